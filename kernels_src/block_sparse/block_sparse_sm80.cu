// Block-sparse attention with mma.sync, on the arguments of block_sparse.py. A thread block takes
// QUERIES rows of one query block, through its tall pieces and then its short ones in twos.
#include "block_sparse_output.cuh"
#include "mma_16bit_sm80.cuh"
#include "mma_8bit_sm80.cuh"

namespace block_sparse {

using namespace mma;

// As block_choices.py gives them, for a height of KEYS.
struct ShortPieces {
  static constexpr bool IS_MASKED = true;
  u32 pieces[2];

  __device__ u32 first(int half) const { return pieces[half] / KEYS * HALF; }
  __device__ bool is_real(int half, int key) const { return key < pieces[half] % KEYS; }

  __device__ float mask(float logit, int, int half, int key) const {
    return is_real(half, key) ? logit : minus_infinity();
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, MIN_BLOCKS) block_sparse_attention(
    const T* q, const T* gate, T* out, T* fine, float* lse, const float* coarse,
    const float* tail_logits, const int* tokens,
    int has_fine, int has_lse, int has_coarse, int has_tail_logits, int has_gate, int has_tokens,
    int heads, int key_heads, int query_rows, int block_size, float scale, float lse_factor,
    i64 q_batch, i64 q_head, i64 q_token, i64 gate_batch, i64 gate_head, i64 gate_token,
    i64 out_batch, i64 out_head, i64 out_token,
    const void* k, const void* v, i64 k_batch, i64 k_head, i64 k_token,
    i64 v_batch, i64 v_head, i64 v_token, const float* key_scales, const float* statistics,
    const int* pieces, const int* piece_counts, i64 pieces_batch, i64 pieces_head, int capacity) {
  extern __shared__ __align__(1024) char memory[];
  const Queries queries{{q, q_batch, q_head, q_token},
                        {gate, gate_batch, gate_head, gate_token},
                        {out, out_batch, out_head, out_token},
                        {fine, out_batch, out_head, out_token},
                        lse, coarse, tail_logits, tokens, nullptr,
                        has_fine != 0, has_lse != 0, has_coarse != 0, has_tail_logits != 0,
                        has_gate != 0, has_tokens != 0, scale, lse_factor};
  const Work work(query_rows, heads);
  const Head head(work, heads, key_heads, DIM, {k, k_batch, k_head, k_token},
                  {v, v_batch, v_head, v_token}, key_scales, statistics);
  const u32 block = work.first_row / u32(block_size);
  const i64 choice = work.batch * pieces_batch + work.head * pieces_head + block;
  const int talls = __ldg(piece_counts + 2 * choice), shorts = __ldg(piece_counts + 2 * choice + 1);
  pieces += choice * capacity;

  const auto token_of = [&](int row) { return has_tokens ? __ldg(tokens + row) : row; };
  // Masked keys score -inf, which only a positive scale preserves. So its sign goes into Q.
  Format<BITS> format{u32(__cvta_generic_to_shared(memory)), head, fmaxf(fabsf(scale), 1e-37f)};
#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    format.load_queries(s, queries.q.of(work), q_token,
                        {token_of(work.row(s, 0)), token_of(work.row(s, 1))},
                        scale < 0 ? 0x80008000 : 0);
  }

  mainloop(format, work, talls, [&](int step) { return PlainTile{u32(__ldg(pieces + step))}; });
  mainloop(format, work, (shorts + 1) / 2, [&](int step) {
    const int* last = pieces + capacity - 1 - 2 * step;
    return ShortPieces{{u32(__ldg(last)), 2 * step + 1 < shorts ? u32(__ldg(last - 1)) : 0}};
  });

#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    const float2 sums =
        finish(format, work, s, talls + shorts > 0, lse, has_lse ? query_rows : 0, lse_factor);
    const auto share = [&](int r) {
      const i64 place = i64(work.sequence) * query_rows + work.row(s, r);
      return has_tail_logits ? queries.tail_share(place, r ? sums.y : sums.x) : 0;
    };
    const auto term = [&] { return i64(work.sequence) * (query_rows / block_size) + block; };
    queries.store(format.strips[s].acc_o, work, term,
                  {token_of(work.row(s, 0)), token_of(work.row(s, 1))}, {share(0), share(1)});
  }
}

}  // namespace block_sparse
