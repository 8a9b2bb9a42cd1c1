// How a cache lies in memory. layout.py works out the numbers.
//
// A page holds its layers in turn, and a layer its heads. An entry is its value and then its key,
// each padded with zeros to a multiple of 32 numbers; a latent's key is only what follows its value.
// They are 16-bit floats, bytes for -127 to 127 from 1, or nibbles for -7.5 to 7.5. A head holds
// cell 0 of its 64 entries, then cell 1, and so on. If it is quantized, 64 scales of keys and 64 of
// values follow, as floats.
//
// A query is 16-bit floats, rotated and padded like the part of an entry that it is multiplied by.
#include "batch.glsl"
#include "halves.glsl"

struct Cache {
  int heads, key_dim, value_dim, key_bits, value_bits;
  bool latent;
  int every, window;  // a window of 0 has no limit
  int value_cells, key_cells, head_bytes;
  int query_cells;
};

int padded(int dim) { return CEIL_DIV(dim, 32) * 32; }

// Of cell 0.
Address entry_in(Cache c, Pages pages, int span, int head, int entry) {
  return page_of(pages, span, entry / PAGE_ENTRIES) + Address(uint(head * c.head_bytes + entry % PAGE_ENTRIES * 16));
}

Address scales_of(Cache c, Address first_cell, int entry) {
  return first_cell + Address(uint((c.value_cells + c.key_cells) * PAGE_ENTRIES * 16 - entry % PAGE_ENTRIES * 12));
}

// Of the key, and of the value.
vec2 read_scales(Cache c, Address first_cell, int entry) {
  if (c.key_bits == 16) return vec2(1);
  InFloats scales = InFloats(scales_of(c, first_cell, entry));
  return vec2(scales.at[0], scales.at[PAGE_ENTRIES]);
}

// Numbers 8 i to 8 i + 7 of a cell, as 16-bit floats. Nibble n of a word is number n % 4 * 2 + n / 4.
uvec4 expand(uvec4 cell, int i, int bits, float scale) {
  if (bits == 16) return cell;
  if (bits == 8) return uvec4(four_halves(cell[2 * i % 4], 128, scale, 0), four_halves(cell[(2 * i + 1) % 4], 128, scale, 0));
  uvec4 halves;
  UNROLL for (int j = 0; j < 4; j++) halves[j] = two_halves(cell[i] >> 4 * j & 0x000F000Fu, 8, scale, scale / 2);
  return halves;
}

// The work items of `SplitKV`.
struct Item {
  int span, first_query, begin, end;
};

int item_count(int list) { return batch_word(batch.work_at[list]); }

Item item_of(int list, int index) {
  const int at = batch_word(batch.work_at[list] + 1) + 4 * index;
  return Item(batch_word(at), batch_word(at + 1), batch_word(at + 2), batch_word(at + 3));
}

int first_item(int list, int span, int tile) {
  const int at = batch.work_at[list] + 2;
  return batch_word(at + MAX_SPANS + batch_word(at + span) + tile);
}
