// How a matrix lies in memory. layout.py works out the numbers.
//
// A strip is 8 rows, and a unit is 32 columns of one row, which one thread handles. A strip holds
// up to four planes, each ordered by unit and then by row, so that 8 threads read neighbours:
//   main    the low 1, 2, 4 or 8 bits of each code, or floats as the file had them; in cells of
//           16 bytes if a unit has that many
//   rest    1 or 2 more bits of each code
//   groups  the integers that multiply a block's scale and minimum, for each of a unit's groups
//   floats  a block's scale and minimum
// Byte b of a word of codes holds a few bits for column 4 j + value_of_byte(b) of several j.
// A kernel defines UNIT_WORDS, as the largest `main` of its matrices.
#include "halves.glsl"

const int STRIP_ROWS = 8, UNIT = 32;
const int K_none = 0, K_f32 = 1, K_f16 = 2, K_bf16 = 3, K_e8m0 = 4;

struct Factor {
  int kind, float_bits, group_bits, zero;
  bool e4m3;
  float gain;
};

struct Layout {
  int kind;  // of plain floats; none for codes
  int main, rest;
  float zero;  // value = scale * (code - zero) + minimum; codes of 8 bits are signed
  bool tabled;
  uvec4 table;
  int block, groups;            // the columns that share floats; groups in a unit
  int group_bits, float_bits;   // for a unit; for a block
  Factor scale, minimum;
  int units, rest_at, groups_at, floats_at, strip_words;
};

struct Unit {
  uint main[UNIT_WORDS], rest[2], groups;
  uvec2 floats[2];  // for each half of the unit
};

// An OFFLOADED tensor is a table of its matrices' addresses.
Address strip_of(Layout f, Address tensor, int matrix, int strips, int strip) {
#ifdef OFFLOADED
  return advanced(InAddresses(tensor).at[matrix], strip, 4 * f.strip_words);
#else
  return advanced(tensor, matrix * strips + strip, 4 * f.strip_words);
#endif
}

// Field `index` of a plane of fields of 4 to 64 bits. Higher bits may follow it.
uvec2 read_field(Address strip, int plane, uint index, int bits) {
  if (bits == 0) return uvec2(0);
  if (bits == 64) return InPairs(strip).at[uint(plane / 2) + index];
  const uint each = uint(32 / bits);
  return uvec2(InWords(strip).at[uint(plane) + index / each] >> index % each * uint(bits), 0);
}

Unit load_unit(Layout f, Address strip, uint row, uint unit) {
  Unit u;
  const uint place = unit * STRIP_ROWS + row;
  UNROLL for (int i = 0; i < UNIT_WORDS / 4; i++)
    if (i < f.main / 4) {
      const uvec4 cell = InCells(strip).at[(unit * uint(f.main / 4) + uint(i)) * STRIP_ROWS + row];
      u.main[4 * i] = cell.x, u.main[4 * i + 1] = cell.y, u.main[4 * i + 2] = cell.z, u.main[4 * i + 3] = cell.w;
    }
  if (f.main < 4) {
    const uvec2 narrow = read_field(strip, 0, place, UNIT * f.main);
    u.main[0] = narrow.x, u.main[1] = narrow.y;
  }
  const uvec2 rest = read_field(strip, f.rest_at, place, UNIT * f.rest);
  u.rest[0] = rest.x, u.rest[1] = rest.y;
  u.groups = read_field(strip, f.groups_at, place, f.group_bits).x;
  const uint block = f.block < UNIT ? 2 * unit : unit / uint(max(f.block / UNIT, 1));
  u.floats[0] = u.floats[1] = read_field(strip, f.floats_at, block * STRIP_ROWS + row, f.float_bits);
  if (f.block < UNIT) u.floats[1] = read_field(strip, f.floats_at, (block + 1) * STRIP_ROWS + row, f.float_bits);
  return u;
}

uint plane_bytes(uint word, int bits, int j) { return word >> j * bits % 8 & 0x01010101u * ((1u << bits) - 1); }

uint table_bytes(uvec4 table, uint codes) {
  uint levels[16];
  UNROLL for (int i = 0; i < 16; i++) levels[i] = (table[i / 4] >> i % 4 * 8 & 0xFFu) * 0x01010101u;
  UNROLL for (int bit = 0; bit < 4; bit++) {
    const uint odd = (codes >> bit & 0x01010101u) * 0xFFu;
    UNROLL for (int i = 0; i < 8; i++)
      if (i < 8 >> bit) levels[i] = levels[2 * i] & ~odd | levels[2 * i + 1] & odd;
  }
  return levels[0];
}

// Columns 4 j to 4 j + 3, as signed bytes.
uint codes_of(Layout f, Unit u, int j) {
  uint codes = plane_bytes(u.main[j * min(f.main, 8) / 8 % UNIT_WORDS], min(f.main, 8), j);
  if (f.rest > 0) codes |= plane_bytes(u.rest[j * f.rest / 8], f.rest, j) << f.main;
  return f.tabled ? table_bytes(f.table, codes) : codes;
}

float as_float(int kind, uint bits) {
  if (kind == K_f16) return unpackHalf2x16(bits).x;
  return uintBitsToFloat(kind == K_f32 ? bits : kind == K_bf16 ? bits << 16 : (bits & 0xFFu) << 23);
}

float factor_value(Factor factor, uint floats, uint groups) {
  if (factor.kind == K_none) return 0;
  const float value = as_float(factor.kind, floats) * factor.gain;
  if (factor.group_bits == 0) return value;
  groups &= (1u << factor.group_bits) - 1;
  return value * (factor.e4m3 ? 256 * unpackHalf2x16(groups << 7).x : float(int(groups) - factor.zero));
}

// The scale and the minimum of one half of a unit.
vec2 factors_of(Layout f, Unit u, int part) {
  const uint groups = u.groups >> part % f.groups * (f.scale.group_bits + f.minimum.group_bits);
  const uvec2 floats = u.floats[part];
  const uint minimum = f.float_bits == 64 ? floats.y : floats.x >> f.scale.float_bits % 32;
  return vec2(factor_value(f.scale, floats.x, groups), factor_value(f.minimum, minimum, groups >> f.scale.group_bits));
}

// Columns 4 j to 4 j + 3.
vec4 values_of(Layout f, Unit u, int j) {
  if (f.kind == K_f32) {
    const int at = 4 * j % UNIT_WORDS;
    return uintBitsToFloat(uvec4(u.main[at], u.main[at + 1], u.main[at + 2], u.main[at + 3]));
  }
  const uvec2 pairs = uvec2(u.main[2 * j % UNIT_WORDS], u.main[2 * j % UNIT_WORDS + 1]);
  if (f.kind == K_f16) return floats_of(pairs);
  if (f.kind == K_bf16) return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xFFFF0000u).xzyw);
  const vec2 factors = factors_of(f, u, j / 4);
  return (vec4(ivec4(codes_of(f, u, j)) << ivec4(24, 8, 16, 0) >> 24) - f.zero) * factors.x + factors.y;
}

// The same times `gain`, as 16-bit floats.
uvec2 halves_of(Layout f, Unit u, int j, float gain) {
  if (f.kind != K_none) return halves_of(values_of(f, u, j) * gain);
  const vec2 factors = factors_of(f, u, j / 4) * gain;
  const bool has_sign = f.tabled || f.main == 8;
  const float whole = floor(f.zero), offset = whole == f.zero ? factors.y : factors.y + (whole - f.zero) * factors.x;
  return four_halves(codes_of(f, u, j) ^ (has_sign ? 0x80808080u : 0), int(whole) + (has_sign ? 128 : 0), factors.x, offset);
}
