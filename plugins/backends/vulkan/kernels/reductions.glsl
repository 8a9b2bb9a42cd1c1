// Reductions over a whole block. Every thread must call them, and gets the result.
#include "common.glsl"

shared uint of_subgroup[SUBGROUPS];

void publish(uint bits) {
  barrier();
  if (LANE == 0) of_subgroup[SUBGROUP_INDEX] = bits;
  barrier();
}

float block_sum(float x) {
  publish(floatBitsToUint(subgroupAdd(x)));
  float total = 0;
  for (int i = 0; i < SUBGROUPS; i++) total += uintBitsToFloat(of_subgroup[i]);
  return total;
}

float block_max(float x) {
  publish(floatBitsToUint(subgroupMax(x)));
  for (int i = 0; i < SUBGROUPS; i++) x = max(x, uintBitsToFloat(of_subgroup[i]));
  return x;
}

uint block_max(uint x) {
  publish(greatest_of_lanes(x));
  for (int i = 0; i < SUBGROUPS; i++) x = max(x, of_subgroup[i]);
  return x;
}

uint block_min(uint x) { return ~block_max(~x); }

// The sum over the threads before this one, and over all.
ivec2 block_counts(int x) {
  ivec2 counts = ivec2(subgroupExclusiveAdd(x), 0);
  publish(uint(sum_of_lanes(x)));
  for (int i = 0; i < SUBGROUPS; i++) counts += int(of_subgroup[i]) * ivec2(i < SUBGROUP_INDEX, 1);
  return counts;
}
