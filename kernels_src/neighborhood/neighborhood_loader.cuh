// The general Hopper kernel's shared memory, and the one thread that fills it.
//
// A job is one head of a tile. Its queries go through one ring. The keys and the values of each of
// its slabs go through another, one after the other. Each buffer has a label that says what it holds.
#pragma once

#include "hopper_overlap.cuh"
#include "neighborhood_boxes.cuh"

namespace neighborhood {

constexpr int GROUPS = QUERIES / 64;
static_assert(QUERIES == KEYS, "both rings have buffers of one size");
using Buffer = Panels<DIM, KEYS>;
constexpr int BUFFERS = JITKERN_SHARED_BYTES / Buffer::BYTES;
constexpr int QUERY_STAGES = 128 / DIM, KEY_STAGES = (BUFFERS - QUERY_STAGES) / 2 * 2;

struct Job {
  Place places[AXES];
  int first_row;  // of the output, for position 0 of the tile's lines
  int slabs;
};

struct alignas(16) Slab {
  enum Kind { WHOLE, MASKED, ADDITIONAL };

  int origin[AXES];  // of its box. For additional keys, the first is how many it has.
  Kind kind;
};

struct Shared {
  char buffers[BUFFERS][Buffer::BYTES];
  Job jobs[QUERY_STAGES];
  Slab slabs[KEY_STAGES / 2];
  MaskTable masks;
  char barriers[Ring<BUFFERS>::BARRIER_BYTES];

  __device__ static u32 address(const void* at) { return __cvta_generic_to_shared(at); }

  __device__ Ring<QUERY_STAGES> query_ring() const { return {address(barriers)}; }
  __device__ u32 queries(u32 turn) const { return address(buffers[turn % QUERY_STAGES]); }
  __device__ Job& job(u32 turn) { return jobs[turn % QUERY_STAGES]; }

  // Keys take the even positions, and values the odd ones.
  __device__ Ring<KEY_STAGES> key_ring() const {
    return {address(barriers) + Ring<QUERY_STAGES>::BARRIER_BYTES};
  }
  __device__ u32 keys(u32 at) const { return address(buffers[QUERY_STAGES + at % KEY_STAGES]); }
  __device__ Slab& slab(u32 at) { return slabs[at % KEY_STAGES / 2]; }

  // No copy writes the rows past a tile or a box, and a weight of zero would not cancel a NaN there.
  __device__ void zero_spare_rows(int queries, int keys) const {
#pragma unroll 1
    for (int panel = 0; panel < BUFFERS * Buffer::COUNT; ++panel) {
      const int used = (panel < QUERY_STAGES * Buffer::COUNT ? queries : keys) * Buffer::WIDTH;
#pragma unroll 1
      for (int at = used + 16 * threadIdx.x; at < Buffer::PANEL_BYTES; at += 16 * JITKERN_THREADS) {
        zero_16_bytes(address(buffers) + panel * Buffer::PANEL_BYTES + at);
      }
    }
  }
};

static_assert(sizeof(Shared) <= JITKERN_SHARED_BYTES);

struct Problem {
  Axis axes[AXES];
  int heads, heads_per_key, heads_together, additional, jobs;

  __device__ int tile_rows() const { return axes[0].tile * axes[1].tile * axes[2].tile; }
  __device__ int box_rows() const { return axes[0].box * axes[1].box * axes[2].box; }

  // How many rows of the output lie between neighbouring tokens of an axis.
  __device__ int rows_per_token(int axis) const {
    return heads * (axis < 1 ? axes[1].length : 1) * (axis < 2 ? axes[2].length : 1);
  }
};

// A tensor, as a map of [batch, T, H, W, channels] whose steps span the dilation. TMA takes only
// five axes, so the head and the lines are offsets along the channels.
struct Source {
  const jitkern::TensorMap& map;
  int head, lines[AXES];

  __device__ int channel(int head_index, const int (&line)[AXES]) const {
    return head_index * head + line[0] * lines[0] + line[1] * lines[1] + line[2] * lines[2];
  }

  __device__ void load(u32 to, Barrier landed, int rows, int batch, const int (&at)[AXES],
                       int channel) const {
    landed.arrive_expecting(rows * DIM * sizeof(T));
#pragma unroll
    for (int panel = 0; panel < Buffer::COUNT; ++panel) {
      load_box(to + panel * Buffer::PANEL_BYTES, map, landed, channel + panel * Buffer::CHANNELS,
               at[2], at[1], at[0], batch);
    }
  }
};

struct Loader {
  const Problem& p;
  Shared& shared;
  const Source &q, &k, &v, &more_k, &more_v;
  u32 position = 0;

  __device__ void load_all() {
    u32 turn = 0;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.jobs; index += gridDim.x) load_job(index, turn++);
  }

  // Jobs that are under way together are neighbours, and share their halos in L2.
  __device__ void load_job(u32 index, u32 turn) {
    const auto take = [&](u32 count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    shared.query_ring().wait_empty(turn);
    Job& job = shared.job(turn);
    int head = take(p.heads_together), lines[AXES], corner[AXES], row = 0, slabs = 1;
    Cover covers[AXES];
#pragma unroll
    for (int a = AXES - 1; a >= 0; --a) {
      const Axis& axis = p.axes[a];
      lines[a] = take(axis.dilation);
      const Place place = job.places[a] = axis.place(lines[a], take(axis.tiles));
      corner[a] = place.origin, covers[a] = Cover(axis, place);
      row += lines[a] * p.rows_per_token(a), slabs *= covers[a].count;
    }
    head += take(u32(p.heads) / p.heads_together) * p.heads_together;
    const int batch = index, key_head = u32(head) / p.heads_per_key;
    job.first_row = batch * p.axes[0].length * p.rows_per_token(0) + row + head;
    job.slabs = slabs + divide_up(p.additional, p.box_rows());
    q.load(shared.queries(turn), shared.query_ring().full(turn), p.tile_rows(), batch, corner,
           q.channel(head, lines));

#pragma unroll 1
    for (int first = 0; first < p.additional; first += p.box_rows()) {
      const Slab slab{{min(p.additional - first, p.box_rows())}, Slab::ADDITIONAL};
      load_slab(slab, batch, {0, 0, first}, more_k, key_head * more_k.head, more_v,
                key_head * more_v.head);
    }
    const int k_channel = k.channel(key_head, lines), v_channel = v.channel(key_head, lines);
    for_each_box(covers, 0, [&](int t, bool masked_t) {
      for_each_box(covers, 1, [&](int h, bool masked_h) {
        for_each_box(covers, 2, [&](int w, bool masked_w) {
          const bool masked = masked_t | masked_h | masked_w | (p.box_rows() < KEYS);
          const Slab slab{{t, h, w}, masked ? Slab::MASKED : Slab::WHOLE};
          load_slab(slab, batch, slab.origin, k, k_channel, v, v_channel);
        });
      });
    });
  }

  template <class Visit>
  __device__ void for_each_box(const Cover (&covers)[AXES], int axis, Visit visit) const {
    const Cover& cover = covers[axis];
    const int box = p.axes[axis].box;
#pragma unroll 1
    for (int at = cover.first; at < cover.first + cover.count * box; at += box) {
      visit(at, cover.needs_mask(at, box));
    }
  }

  __device__ void load_slab(const Slab& slab, int batch, const int (&at)[AXES], const Source& keys,
                            int key_channel, const Source& values, int value_channel) {
    const auto ring = shared.key_ring();
    ring.wait_empty(position);
    shared.slab(position) = slab;
    keys.load(shared.keys(position), ring.full(position), p.box_rows(), batch, at, key_channel);
    ring.wait_empty(++position);
    values.load(shared.keys(position), ring.full(position), p.box_rows(), batch, at, value_channel);
    ++position;
  }
};

}  // namespace neighborhood
