// Joins the splits of attend.metal, each a weighted sum, its highest score and its total weight.
// A thread writes one value of one query.

const uint at = thread_position_in_grid.x, splits = parts_shape[1], size = parts_shape[2] - 2;
const size_t query = thread_position_in_grid.y;
const auto first = parts + query * splits * (size + 2);

float peak = -1e30f, total = 0.0f, sum = 0.0f;
for (uint split = 0; split < splits; split++) peak = max(peak, first[split * (size + 2) + size]);
for (uint split = 0; split < splits; split++) {
    const auto part = first + split * (size + 2);
    const float weight = exp(part[size] - peak);
    total = fma(weight, part[size + 1], total);
    sum = fma(weight, part[at], sum);
}
mixed[query * size + at] = total == 0.0f ? 0.0f : sum / total;
if (at == 0) log_totals[query] = total == 0.0f ? -1e30f : peak + log(total);
