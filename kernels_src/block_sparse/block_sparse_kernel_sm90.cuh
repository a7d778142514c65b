// Block-sparse attention on Hopper, with video sparse attention's coarse term in its epilogue.
// block_sparse_sm90.cu and block_sparse_8bit_sm90.cu each end with this file, after they define a
// `Format`, the parameters that end the kernel's list, and their names.
//
// Q, the gate and the output have strides for batch, head and token. With `has_tokens`, the query
// in row i is token `tokens[i]`, or none if that is negative. `fine` is laid out as the output, and
// gets it without the coarse term. With `tail_logits`, which are laid out as `lse` but in base 2,
// the coarse term is the value of one more key in each row's softmax.
#pragma once

#include "block_sparse_consumer_sm90.cuh"

namespace block_sparse {

constexpr int CONSUMER_REGISTERS = 224;

__global__ void __launch_bounds__(JITKERN_THREADS, 1) block_sparse_attention(
    const T* q, const T* gate, T* out, T* fine, float* lse, const float* coarse,
    const float* tail_logits, const int* tokens,
    int has_fine, int has_lse, int has_coarse, int has_tail_logits, int has_gate, int has_tokens,
    int heads, int key_heads, int query_rows, int block_size, float scale, float lse_factor,
    i64 q_batch, i64 q_head, i64 q_token, i64 gate_batch, i64 gate_head, i64 gate_token,
    i64 out_batch, i64 out_head, i64 out_token,
    const int* chosen, const int* order, const int* split_votes, const int* pace_votes,
    int choices_batch, int choices_head, int has_order, const int* sizes, int key_blocks,
    int batch_size, int* counters, int* semaphores, float* partials, int band,
    FORMAT_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  Format::write_constants(memory);
  const Problem p{batch_size, heads, key_heads, query_rows / SLICE, key_blocks, block_size,
                  sizes, 0, reinterpret_cast<const u32*>(chosen), order, split_votes, pace_votes,
                  choices_batch, choices_head, has_order != 0, band,
                  reinterpret_cast<u32*>(counters), reinterpret_cast<u32*>(semaphores)};
  const Format format{p, FORMAT_ARGUMENTS};
  specialise_warps<CONSUMER_REGISTERS>(memory, p, format, [&](const QueueReader<Format>& reader) {
    const Queries queries{{q, q_batch, q_head, q_token},
                          {gate, gate_batch, gate_head, gate_token},
                          {out, out_batch, out_head, out_token},
                          {fine, out_batch, out_head, out_token},
                          lse, coarse, tail_logits, tokens, reinterpret_cast<float4*>(partials),
                          has_fine != 0, has_lse != 0, has_coarse != 0, has_tail_logits != 0,
                          has_gate != 0, has_tokens != 0, scale, lse_factor};
    Consumer<Format>{reader, p, queries, format}.attend_all();
  });
}

}  // namespace block_sparse
