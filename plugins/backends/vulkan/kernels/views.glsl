// Walks up to four axes. The first needs no size.
struct View {
  ivec3 sizes;
  ivec4 strides;
  int offset;
};

int index_in(View view, int i) {
  const uvec3 sizes = uvec3(view.sizes);
  const uint third = uint(i) / sizes.z, second = third / sizes.y;
  const ivec4 steps = ivec4(second / sizes.x, second % sizes.x, third % sizes.y, uint(i) % sizes.z) * view.strides;
  return view.offset + steps.x + steps.y + steps.z + steps.w;
}
