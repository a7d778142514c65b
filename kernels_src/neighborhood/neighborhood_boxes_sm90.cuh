// Who sees what in the general Hopper kernel: windows, tiles of queries, and boxes of keys.
//
// With dilation d, an axis falls into d lines that never meet, and positions count along one line.
// A tile's halo is the keys that its queries see between them.
#pragma once

#include "hopper_async.cuh"

namespace neighborhood {

using namespace hopper;

constexpr int AXES = 3;

__device__ inline u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

struct Span {
  int first, end;
};

// Where a tile lies on one axis.
struct alignas(16) Place {
  int origin;  // of its copy, which slides back rather than pass the end of the line
  int first, last;  // its own queries, of which it may have none
  int length;  // of the line

  // A query that is not the tile's own sees what the nearest of those does.
  __device__ int nearest(int position) const { return min(max(position, first), last); }
};

struct Axis {
  int length, window, stride, dilation, causal;
  int tile, tiles, box;  // the side of a tile, the tiles in each line, and the side of a box

  __device__ Place place(int line, int index) const {
    const int n = dilation > 1 ? divide_up(length - line, dilation) : length, first = index * tile;
    return {min(first, n - tile), first, min(first + tile, n) - 1, n};
  }

  // The query whose window this one shares.
  __device__ int lead(int query) const {
    if (stride == 1) return query;
    return query + (causal ? stride - 1 : stride / 2) - u32(query) % u32(stride);
  }

  __device__ Span seen(const Place& place, int query, int lead) const {
    const int first = max(min(lead - (causal ? window - 1 : window / 2), place.length - window), 0);
    return {first, causal ? query + 1 : first + window};
  }
};

// The boxes that cover a tile's halo along one axis. They too slide back from the end of the line,
// since other tokens lie past it. Before its start, a copy reads zeros.
struct Cover {
  int first, count;
  Span common;  // what all of the tile's queries see

  Cover() = default;
  __device__ Cover(const Axis& axis, const Place& place) {
    const int head = place.nearest(place.first), tail = place.last;
    const Span low = axis.seen(place, head, axis.lead(head));
    const Span high = axis.seen(place, tail, axis.lead(tail));
    count = divide_up(high.end - low.first, axis.box);
    first = min(low.first, place.length - count * axis.box);
    common = {high.first, low.end};
  }

  __device__ bool needs_mask(int origin, int box) const {
    return origin < common.first || origin + box > common.end;
  }
};

// The coordinates of the token in some row of a tile or a box. Spare rows lie past its first side.
__device__ inline void locate(u32 row, u32 height, u32 width, int (&at)[AXES]) {
  at[0] = row / width / height, at[1] = row / width % height, at[2] = row % width;
}

// For each axis and bound, the keys of a box whose coordinate is below it. A mask has a bit for
// each of a thread's keys, as `Softmax::apply_mask` wants them, so each lane of a quad has its own.
struct MaskTable {
  u32 below[KEYS + 2 + AXES][4];  // no box's sides add up to more than KEYS + 2

  __device__ static int start(const Axis (&axes)[AXES], int axis) {
    return axis + (axis > 0 ? axes[0].box : 0) + (axis > 1 ? axes[1].box : 0);
  }

  // For the first 4 * AXES warps.
  __device__ void fill(const Axis (&axes)[AXES], int warp) {
    static_assert(KEYS == 4 * 32);
    const int lane = threadIdx.x % 32, axis = warp / 4, pair = warp % 4;
    int at[AXES];
    locate(lane / 2 * 8 + 2 * pair + lane % 2, axes[1].box, axes[2].box, at);
    // An index that is not a constant would move the arrays to local memory.
    const auto pick = [axis](int t, int h, int w) { return axis == 0 ? t : axis == 1 ? h : w; };
    const int own = pick(at[0], at[1], at[2]), side = pick(axes[0].box, axes[1].box, axes[2].box);
#pragma unroll 1
    for (int bound = 0; bound <= side; ++bound) {
      const u32 mask = __ballot_sync(ALL_LANES, own < bound);
      if (lane == 0) below[start(axes, axis) + bound][pair] = mask;
    }
  }

  // This thread's keys that lie in `seen` on every axis, of the box at `origin`.
  __device__ u32 within(const Axis (&axes)[AXES], const Span (&seen)[AXES],
                        const int (&origin)[AXES]) const {
    u32 mask = ~0u;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u32* own = below[start(axes, axis)];
      const auto before = [&](int position) {
        const int bound = max(min(position - origin[axis], axes[axis].box), 0);
        u32 offset = sizeof(below[0]) * bound + sizeof(u32) * (threadIdx.x % 4);
        asm("" : "+r"(offset));  // so that the rest of the address is one uniform register
        return *reinterpret_cast<const u32*>(reinterpret_cast<const char*>(own) + offset);
      };
      mask &= before(seen[axis].end) & ~before(seen[axis].first);
    }
    return mask;
  }

  // A lane's keys that are among a KV tile's first `count`.
  __device__ static u32 leading(u32 count, int lane) {
    const int bits = count / 8 * 2 + max(min(int(count % 8 - 2 * lane), 2), 0);
    return (1ull << bits) - 1;
  }
};

}  // namespace neighborhood
