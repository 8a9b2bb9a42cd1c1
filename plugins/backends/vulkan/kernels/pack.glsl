// Repacks rows from a file's format into strips (strips.glsl). A thread makes one word.
//
// FILE holds whole matrices, or a part of one that starts a strip. SIZES has the number of strips,
// and the rows of each matrix in FILE. PIECES has the tables of `field_pieces`.
//
// Given MOVES (gpu/offloading/bus.py), FILE holds stored experts of STORED_BYTES instead, whose
// matrices have HEIGHT rows, and go PACKED_AT bytes into their places, which TABLE then lists.
#include "strips.glsl"

struct Field {
  int first, count, flip;
};

int first_row, rows;
Address file;

uint file_byte(int at) { return InWords(file).at[at / 4] >> at % 4 * 8 & 0xFFu; }

uint file_bytes(int at, int bits) {
  uint value = 0;
  for (int i = 0; i < bits / 8; i++) value |= file_byte(at + i) << 8 * i;
  return value;
}

bool exists(int row, int column) { return row < rows && column < COLUMNS; }
int block_at(int row, int column) { return ((first_row + row) * (COLUMNS / FILE_BLOCK) + column / FILE_BLOCK) * BLOCK_BYTES; }

uint gathered(Field field, int row, int column, int group) {
  if (!exists(row, column)) return 0;
  uint value = 0;
  for (int i = 0; i < field.count; i++) {
    const uint piece = InWords(PIECES).at[field.first + column % FILE_BLOCK / group * field.count + i];
    value |= (file_byte(block_at(row, column) + int(piece >> 16)) >> (piece >> 8 & 7) & (1u << (piece >> 4 & 15)) - 1) << (piece & 15);
  }
  return value ^ uint(field.flip);
}

uint plane_word(int index, int bits, int below) {
  const int together = min(bits, 4), row = index / together % STRIP_ROWS;
  const int word = index / together / STRIP_ROWS * together + index % together, first = word * 32 / bits;
  uint result = 0;
  for (int i = 0; i < 32 / bits; i++)
    if (LAYOUT.kind != K_none)
      result |= exists(row, first + i) ? file_bytes(block_at(row, first + i), bits) << i * bits : 0;
    else
      result |= (gathered(CODES, row, first + i / 4 * 4 + value_of_byte(i % 4), 1) >> below & (1u << bits) - 1) << i % 4 * 8 + i / 4 * bits;
  return bits == 8 ? result ^ 0x80808080u : result;
}

uint groups_word(int index) {
  const int bits = max(LAYOUT.group_bits, 1), each = LAYOUT.scale.group_bits + LAYOUT.minimum.group_bits;
  uint result = 0;
  for (int i = 0; i < 32 / bits; i++)
    for (int group = 0; group < LAYOUT.groups; group++) {
      const int place = index * (32 / bits) + i, row = place % STRIP_ROWS, column = place / STRIP_ROWS * UNIT + group * UNIT / 2;
      const uint both = gathered(SCALES, row, column, FILE_GROUP) | gathered(MINIMA, row, column, FILE_GROUP) << LAYOUT.scale.group_bits;
      result |= both << i * bits + group * each;
    }
  return result;
}

uint floats_word(int index) {
  const int bits = max(LAYOUT.float_bits, 1);
  uint result = 0;
  for (int i = 0; i < CEIL_DIV(32, bits); i++) {
    const int place = index * 32 / bits + i, row = place % STRIP_ROWS, column = place / STRIP_ROWS * LAYOUT.block;
    if (!exists(row, column)) continue;
    const uint scale = file_bytes(block_at(row, column) + SCALE_BYTE, LAYOUT.scale.float_bits);
    const uint minimum = file_bytes(block_at(row, column) + MINIMUM_BYTE, LAYOUT.minimum.float_bits);
    result |= bits == 64 ? (index % 2 == 0 ? scale : minimum) : (scale | minimum << LAYOUT.scale.float_bits % 32) << i * bits;
  }
  return result;
}

#ifdef MOVES
shared Address move[2];
#endif

void main() {
#ifdef MOVES
  const int arrival = BLOCK / EXPERT_BLOCKS, index = BLOCK % EXPERT_BLOCKS * THREADS + THREAD;
  if (THREAD < 2) move[THREAD] = InAddresses(MOVES).at[2 * arrival + THREAD];  // It comes across the bus.
  barrier();
  const ivec2 sizes = ivec2(CEIL_DIV(HEIGHT, STRIP_ROWS), HEIGHT);
  const Address target = move[1] + PACKED_AT;
  if (index < 2) OutWords(TABLE).at[2 * int(move[0]) + index] = unpackUint2x32(target)[index];
  file = advanced(FILE, arrival, STORED_BYTES);
#else
  const int index = BLOCK * THREADS + THREAD;
  const ivec2 sizes = ivec2(unpackUint2x32(SIZES));
  const Address target = STRIPS;
  file = FILE;
#endif
  const int strip = index / LAYOUT.strip_words, word = index % LAYOUT.strip_words;
  if (strip >= sizes.x) return;
  const int strips = CEIL_DIV(sizes.y, STRIP_ROWS), within = strip % strips * STRIP_ROWS;
  first_row = strip / strips * sizes.y + within, rows = sizes.y - within;
  uint result = 0;
  if (word < LAYOUT.rest_at) result = plane_word(word, LAYOUT.main, 0);
  else if (word < LAYOUT.groups_at) result = plane_word(word - LAYOUT.rest_at, max(LAYOUT.rest, 1), LAYOUT.main);
  else if (word < LAYOUT.floats_at) result = groups_word(word - LAYOUT.groups_at);
  else result = floats_word(word - LAYOUT.floats_at);
  OutWords(target).at[index] = result;
}
