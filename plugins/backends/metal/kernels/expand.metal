// Weights to floats: a thread writes 8 values of one of the wanted rows.

const uint first = thread_position_in_grid.x * 8, index = thread_position_in_grid.y;
const uint row = wanted[index];
const auto unit = codes + (size_t(row) * (COLUMNS / 32) + first / 32) * UNIT_LENGTH;
UNROLL for (uint i = 0; i < 8; i++) {
    const uint column = first + i;
    const float code = code_at(unit, column % 32) * step_of(column % 32) - float(ZERO);
    out[size_t(index) * COLUMNS + column] = SCALE_AT(row, column) * code + MINIMUM_AT(row, column);
}
