// How a cache lies in memory.
//
// A page holds its layers in turn, and a layer its heads. A head is 64 entries, then, if it is
// quantized, 64 words with the bfloat16 scales of an entry's key (low half) and value.
// An entry is its value, then its key; a latent's key is only what follows its value. Each is
// padded with zeros to 32 bytes, and is 16-bit floats, signed bytes, or nibbles for -7.5 to 7.5.
//
// A query is stored like the part of an entry that it is multiplied by, then 16 bytes that start
// with two float scales: for the key, and for a latent's value.
#pragma once
#include "batch.cuh"

struct Cache {
  int heads, key_dim, value_dim, key_bits, value_bits;
  bool latent;
  int every, window;  // a window of 0 has no limit

  constexpr bool quantized() const { return key_bits < 16; }
  constexpr int own_key_dim() const { return latent ? key_dim - value_dim : key_dim; }
  constexpr int value_bytes() const { return round_up(ceil_div(value_dim * value_bits, 8), 32); }
  constexpr int key_bytes() const { return round_up(own_key_dim() * key_bits / 8, 32); }
  constexpr int entry_bytes() const { return value_bytes() + key_bytes(); }
  constexpr int scales_at() const { return PAGE_ENTRIES * entry_bytes(); }
  constexpr int head_bytes() const { return scales_at() + (quantized() ? 4 * PAGE_ENTRIES : 0); }
  constexpr int scored_bytes() const { return latent ? entry_bytes() : key_bytes(); }
  constexpr int query_bytes() const { return scored_bytes() + 16; }

  // A partial result is the mixed values, with their padding, then the log2 of their total weight.
  constexpr int padded_dim() const { return value_bytes() * 8 / value_bits; }
  constexpr int partial_floats() const { return padded_dim() + 4; }

  constexpr int visible_end(int position) const { return (position + 1) / every; }
  constexpr int visible_start(int position) const { return window ? position + 1 - window : 0; }
};

// How attention is divided. A span's queries for one cache head are numbered token * stride +
// query head. They are cut into tiles, and a tile's entries into items, one for each block.
struct SplitKV {
  int share, stride, tile;  // query heads for each cache head; the same, padded; queries in a tile
};

struct Item {
  int span, first_query, begin, end;
};

struct Work {
  int item_count, items_at;
  int first_tile[MAX_SPANS];
  int first_item[1];  // for each tile, and one more

  INLINE static const Work &of(const Batch &batch, int list) { return *reinterpret_cast<const Work *>(batch.words(batch.work_at[list])); }
};
