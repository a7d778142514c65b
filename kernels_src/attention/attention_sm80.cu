// Dense attention with mma.sync. A thread block takes QUERIES rows of one head, through the KV
// tiles of which every row sees every key, and then through the masked ones. It loads no others.
#include "mma_16bit_sm80.cuh"
#include "mma_8bit_sm80.cuh"

namespace attention {

using namespace mma;

struct MaskedTile : PlainTile {
  static constexpr bool IS_MASKED = true;
  const float* biases;  // of a mask's row, as attention_mask.py makes them
  int keys;
  bool has_mask, is_causal;

  __device__ float bias(int key) const {
    return has_mask ? __ldg(biases + key) : key < keys ? 0 : minus_infinity();
  }

  __device__ bool is_real(int half, int key) const {
    return bias(first(half) + key) != minus_infinity();
  }

  __device__ float mask(float logit, int query, int half, int key) const {
    key += first(half);
    return is_causal && key > query ? minus_infinity() : logit + bias(key);
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, MIN_BLOCKS) attention(
    const T* q, T* out, float* lse, int has_lse, int heads, int key_heads, int queries, int keys,
    int head_size, int is_causal, float scale,
    i64 q_batch, i64 q_head, i64 q_token, i64 out_batch, i64 out_head, i64 out_token,
    const void* k, const void* v, i64 k_batch, i64 k_head, i64 k_token,
    i64 v_batch, i64 v_head, i64 v_token, const float* key_scales, const float* statistics,
    const int* tiles, const int* counts, const float* biases, int has_mask, int mask_batch,
    int mask_head) {
  extern __shared__ __align__(1024) char memory[];
  const Work work(queries, heads);
  const Head head(work, heads, key_heads, head_size, {k, k_batch, k_head, k_token},
                  {v, v_batch, v_head, v_token}, key_scales, statistics);

  // A mask's tiles are larger than ours.
  constexpr u32 PARTS = MASK_KEYS / KEYS;
  const int mask_tiles = (keys + MASK_KEYS - 1) / MASK_KEYS;
  const i64 mask_row = work.batch * mask_batch + work.head * mask_head;
  const int seen = is_causal ? min(min(work.first_row + QUERIES, queries), keys) : keys;
  int plain = (is_causal ? min(work.first_row, keys) : keys) / KEYS;
  int masked = (seen + KEYS - 1) / KEYS - plain;
  if (has_mask) {
    plain = PARTS * __ldg(counts + 2 * mask_row), masked = PARTS * __ldg(counts + 2 * mask_row + 1);
    tiles += mask_row * mask_tiles, biases += mask_row * mask_tiles * MASK_KEYS;
  }
  const auto listed = [&](int place, u32 step) {
    return __ldg(tiles + place) * MASK_KEYS + step % PARTS * KEYS;
  };

  const auto token_of = [&](int row) { return row < queries ? row : -1; };
  Format<BITS> format{u32(__cvta_generic_to_shared(memory)), head, scale};
#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    format.load_queries(s, Strided<const T>{q, q_batch, q_head}.of(work), q_token,
                        {token_of(work.row(s, 0)), token_of(work.row(s, 1))}, 0);
  }

  mainloop(format, work, plain, [&](u32 step) {
    return PlainTile{has_mask ? listed(step / PARTS, step) : step * KEYS};
  });
  mainloop(format, work, masked, [&](u32 step) {
    const u32 key = has_mask ? listed(mask_tiles - 1 - step / PARTS, step) : (plain + step) * KEYS;
    return MaskedTile{{key}, biases, keys, has_mask != 0, is_causal != 0};
  });

#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    finish(format, work, s, plain + masked > 0, lse, has_lse ? queries : 0);
    u32 rows[DIM / 4];
    pack_all<T>(format.strips[s].acc_o, rows);
    store_rows(rows, Strided<T>{out, out_batch, out_head}.of(work), out_token,
               {token_of(work.row(s, 0)), token_of(work.row(s, 1))}, head_size);
  }
}

}  // namespace attention
