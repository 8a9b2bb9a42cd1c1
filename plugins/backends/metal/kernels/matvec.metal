// Matmuls with packed weights. LANES threads share ROWS rows and TOKENS inputs, and take units of
// 32 columns in turn. With SLOTS, each input is multiplied by so many picked matrices.

const uint height = codes_shape[1];
const uint lane = thread_position_in_grid.x % LANES;
const uint first_row = thread_position_in_grid.x / LANES * ROWS;
const uint first_matmul = thread_position_in_grid.y * TOKENS;
#if SLOTS
const uint matmuls = x_shape[0] * SLOTS, first_input = first_matmul / SLOTS;
const uint matrix_start = picks[first_matmul] * height;
#else
const uint matmuls = x_shape[0], first_input = first_matmul, matrix_start = 0;
#endif
const uint last_input = x_shape[0] - 1;

float sums[TOKENS][ROWS] = {};
for (uint unit = lane; unit < COLUMNS / 32; unit += LANES) {
    UNROLL for (uint start = 0; start < 32; start += SPAN) {
        const uint column = unit * 32 + start;
        float dots[TOKENS][ROWS] = {}, totals[TOKENS] = {};
        UNROLL for (uint i = 0; i < SPAN; i++) {
            float inputs[TOKENS];
            UNROLL for (uint t = 0; t < TOKENS; t++) {
                inputs[t] = (x + size_t(min(first_input + t, last_input)) * COLUMNS + column)[i];
                totals[t] += inputs[t];
                inputs[t] *= step_of(start + i);
            }
            UNROLL for (uint r = 0; r < ROWS; r++) {
                const size_t row = matrix_start + min(first_row + r, height - 1);
                const auto words = codes + (row * (COLUMNS / 32) + unit) * UNIT_LENGTH;
                const float code = code_at(words, start + i);
                UNROLL for (uint t = 0; t < TOKENS; t++) dots[t][r] = fma(code, inputs[t], dots[t][r]);
            }
        }
        UNROLL for (uint r = 0; r < ROWS; r++) {
            const uint row = matrix_start + min(first_row + r, height - 1);
            const float times = SCALE_AT(row, column);
            const float offset = MINIMUM_AT(row, column) - float(ZERO) * times;
            UNROLL for (uint t = 0; t < TOKENS; t++) {
                sums[t][r] = fma(times, dots[t][r], sums[t][r]);
                if (HAS_OFFSET) sums[t][r] = fma(offset, totals[t], sums[t][r]);
            }
        }
    }
}

UNROLL for (uint t = 0; t < TOKENS; t++) {
    UNROLL for (uint r = 0; r < ROWS; r++) {
        float sum = sums[t][r];
        UNROLL for (uint step = 1; step < LANES; step *= 2) sum += simd_shuffle_xor(sum, ushort(step));
        if (lane == 0 && first_row + r < height && first_matmul + t < matmuls) {
            out[size_t(first_matmul + t) * height + first_row + r] = sum;
        }
    }
}
