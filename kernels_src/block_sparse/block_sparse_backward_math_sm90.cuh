// What a consumer of block_sparse_backward_sm90.cu loads and computes in a step.
//
// The other side comes through the forward kernel's scheduler warp, as if it were keys in blocks of
// 64. Its ov goes in the ring of keys, because that is the buffer which is freed first.
#pragma once

#include "block_sparse_roles_sm90.cuh"
#include "hopper_overlap.cuh"
#include "warp_rows.cuh"

namespace block_sparse {

using Layout = Panels<DIM, KEYS>;
constexpr int ACCS = FOR_KEYS ? 2 : 1;  // d(qk), and dV
// Beside two accumulators of 128 channels, the registers have room for few of the own rows'
// channels.
constexpr bool OWN_IN_SHARED = ACCS * DIM > 128;

alignas(16) __device__ const float NO_ROWS[SHORT] = {};

// A slice's lse and delta are shifted by this, so that they end on a multiple of 16. Then those of
// each piece start on one.
__device__ inline int shift_for(int size) { return -size & SHORT - 1; }

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES;
  static constexpr int KEY_BUFFERS = OWN_IN_SHARED ? 4 : 7, VALUE_BUFFERS = OWN_IN_SHARED ? 5 : 7;
  // Each buffer of queries has softmax stats, one float for each row. The consumers' own rows
  // follow.
  static constexpr int STATS_BYTES = FOR_KEYS ? 4 * KEYS : 0, ALL_STATS_BYTES = 16 * STATS_BYTES;
  static constexpr int OWN_BYTES = OWN_IN_SHARED ? 2 * Layout::BYTES : 0;
  static constexpr int KEYS_LOADED = KEY_BYTES + STATS_BYTES, VALUES_LOADED = KEYS_LOADED;
  static constexpr int EXTRA_BYTES = ALL_STATS_BYTES + CONSUMERS * OWN_BYTES;

  const Problem& p;
  const jitkern::TensorMap &qk_tall, &qk_short, &ov_tall, &ov_short;
  const float *lse, *delta;
  u32 base;

  __device__ u32 stats(u32 buffer) const {
    return base + Rings<Format>::EXTRA_AT + (buffer - base) / Layout::BYTES * STATS_BYTES;
  }

  __device__ void load_stats(const Copy& copy, const float* rows) const {
    const auto [slice, row] = copy.piece;
    rows += (i64(copy.batch * p.heads + copy.head) * p.key_blocks + slice) * SLICE;
    tma_load_bytes(stats(copy.buffer) + 4 * SHORT * copy.slot,
                   row > -SHORT ? rows + row + shift_for(row) : NO_ROWS, 4 * copy.rows,
                   copy.landed);
  }

  __device__ void load_keys(const Copy& copy) const {
    copy.in_boxes<Layout>(ov_tall, ov_short);
    if (FOR_KEYS) load_stats(copy, delta);
  }

  __device__ void load_values(const Copy& copy) const {
    copy.in_boxes<Layout>(qk_tall, qk_short);
    if (FOR_KEYS) load_stats(copy, lse);
  }
};

// An own tensor's 64 rows, which are the left operand of a matmul at each step. With
// OWN_IN_SHARED, only the first `Channels` stay in registers.
template <int Channels> struct Resident {
  u32 fragments[DIM / 4], address;

  __device__ void load(const T* rows, i64 stride, const int (&tokens)[2], u32 room, int group) {
    load_rows(fragments, rows, stride, tokens);
    fence_operand(fragments);
    if (!OWN_IN_SHARED) return;
    const int lane = fresh_lane(), row = threadIdx.x / 32 % 4 * 16 + lane % 16;
    sync_group(group);
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      const u32 panel = room + step / 4 * Layout::PANEL_BYTES;
      stmatrix(panel + swizzled(row, step % 4 * 2 + lane / 16), fragments + 4 * step);
    }
    fence_async_proxy();
    sync_group(group);
    address = room;
  }

  template <bool Add> __device__ void add_channels(float (&dots)[KEYS / 2], u32 rows, int step) {
    const u32 along = step / 4 * Layout::PANEL_BYTES + step % 4 * 32;
    const auto other = Descriptor::at(rows).plus(along);
    if (OWN_IN_SHARED && 16 * step >= Channels) {
      wgmma_ss<T, Add>(dots, Descriptor::at(address).plus(along), other);
    } else {
      wgmma_rs<T, KEYS, true, Add>(dots, fragments + 4 * step, other);
    }
  }

  __device__ void start_dots(float (&dots)[KEYS / 2], u32 rows) {
    forget(dots);
    wgmma_fence();
    add_channels<false>(dots, rows, 0);
#pragma unroll
    for (int step = 1; step < DIM / 16; ++step) add_channels<true>(dots, rows, step);
    wgmma_commit();
  }
};

// Rows are own, and columns the other side's.
struct Math {
  Resident<48> qk;
  Resident<0> ov;
  float acc[ACCS][DIM / 2] = {};
  float weights[KEYS / 2], ds[KEYS / 2];  // S and then P; dP and then dS
  u32 packed[KEYS / 4];                   // P or dS, for the matmul under way
  float scale, lse[2], delta[2];

  __device__ void start_acc(int which, u32 rows) {
    const auto other = Descriptor::at(rows, Layout::PANEL_BYTES);
    fence_operand(acc[which]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      wgmma_rs<T, DIM>(acc[which], packed + 4 * step, other.plus(step * 16 * Layout::WIDTH));
    }
    wgmma_commit();
  }

  __device__ void finish_acc(int which) {
    wgmma_wait();
    fence_operand(acc[which]);
    fence_operand(packed);
  }

  // Gives each element its query's value: from `stats` by its column, or from `own` by its row.
  template <class Change>
  __device__ static void for_each(u32 stats, const float (&own)[2], Change change) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 4) {
      const float2 pair = FOR_KEYS ? load_shared_pair(stats + 8 * (i + threadIdx.x % 4)) : float2{};
#pragma unroll
      for (int j = 0; j < 4; ++j) change(i + j, !FOR_KEYS ? own[j / 2] : j % 2 ? pair.y : pair.x);
    }
  }

  // Once at most `Pending` later matmuls are under way. A padded own row's weights may be anything.
  template <int Pending> __device__ void find_weights(u32 stats, u32 unlinked_slots) {
    wgmma_wait<Pending>();
    fence_operand(weights);
    for_each(stats, lse, [&](int i, float log_total) {
      weights[i] = fast_exp2(fmaf(weights[i], scale, -log_total));
    });
    fence_operand(weights);
    if (!unlinked_slots) return;
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) weights[i] = unlinked_slots >> i / 8 & 1 ? 0 : weights[i];
    fence_operand(weights);
  }

  __device__ void find_ds(u32 stats) {
    fence_operand(ds);
    for_each(stats, delta, [&](int i, float mean) { ds[i] = weights[i] * (ds[i] - mean); });
    fence_operand(ds);
  }
};

}  // namespace block_sparse
