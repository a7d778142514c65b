// The general Hopper kernel's producer: a thread that walks work tiles, and loads what they need.
#pragma once

#include "hopper_tile_scheduler.cuh"
#include "neighborhood_pipeline_sm90.cuh"

namespace neighborhood {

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
      tma_load(to + panel * Buffer::PANEL_BYTES, map, landed, channel + panel * Buffer::CHANNELS,
               at[2], at[1], at[0], batch);
    }
  }
};

// A work tile's way through the additional keys, and then through its boxes.
struct Walk {
  const Problem& p;
  const Cover (&covers)[AXES];
  int at[AXES];
  int taken = 0;  // of the additional keys

  __device__ bool is_additional() const { return taken < p.additional; }

  __device__ void advance() {
    if (is_additional()) {
      taken += p.box_rows();
      return;
    }
#pragma unroll
    for (int a = AXES - 1; a >= 0; --a) {
      if ((at[a] += p.axes[a].box) < covers[a].first + covers[a].count * p.axes[a].box) return;
      at[a] = covers[a].first;
    }
  }

  __device__ void describe(KvTile& kv) const {
    if (is_additional()) {
      const u32 keys = min(p.additional - taken, p.box_rows());
      kv = {{-KEYS}, keys < p.kv_tile_keys()};  // a box that nobody sees
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) kv.additional[lane] = MaskTable::leading(keys, lane);
    } else {
      bool needs_mask = p.box_rows() < p.kv_tile_keys();
#pragma unroll
      for (int a = 0; a < AXES; ++a) needs_mask |= covers[a].needs_mask(at[a], p.axes[a].box);
      kv = {{at[0], at[1], at[2]}, needs_mask};
    }
  }
};

struct Producer {
  const Problem& p;
  Pipeline pipeline;
  const Source &q, &k, &v, &more_k, &more_v;
  Stage stage;  // of the next keys, which is already ours

  __device__ void load_all(const TileScheduler& scheduler, u32 index) {
    pipeline.full(stage).arrive_expecting(0);  // the first stage has no values
    u32 round = 0;
#pragma unroll 1
    for (; index < scheduler.work_tiles; ++round) {
      const u32 next = scheduler.fetch_next_work();  // early, so that the loads hide its latency
      load_work(index, round);
      index = next;
    }
    pipeline.full(stage).arrive_expecting(0);  // and the last no keys
    pipeline.work(round).kv_tiles = 0;
    pipeline.query_ring().wait_empty(round);
    pipeline.query_ring().full(round).arrive_expecting(0);
  }

  // Work tiles that are under way together are neighbours, and share their halos in L2.
  __device__ void load_work(u32 index, u32 round) {
    const auto take = [&](u32 count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    WorkTile& work = pipeline.work(round);
    int lines[AXES], corner[AXES], row = 0, kv_tiles = 1;
    Cover covers[AXES];
#pragma unroll
    for (int a = AXES - 1; a >= 0; --a) {
      const Axis& axis = p.axes[a];
      lines[a] = axis.dilation > 1 ? take(axis.dilation) : 0;
      const Place place = work.places[a] = axis.place(lines[a], take(axis.tiles));
      corner[a] = place.origin, covers[a] = Cover(axis, place);
      work.row_steps[a] = axis.dilation * p.rows_per_token(a);
      row += lines[a] * p.rows_per_token(a), kv_tiles *= covers[a].count;
    }
    const int head = take(p.heads), batch = index, key_head = u32(head) / p.heads_per_key;
    work.first_row = batch * p.axes[0].length * p.rows_per_token(0) + row + head;
    work.kv_tiles = kv_tiles += p.additional ? divide_up(p.additional, p.box_rows()) : 0;
    Walk walk{p, covers, {covers[0].first, covers[1].first, covers[2].first}};
    walk.describe(work.first_kv);
    pipeline.query_ring().wait_empty(round);
    q.load(pipeline.queries(), pipeline.query_ring().full(round), p.tile_rows(), batch, corner,
           q.channel(head, lines));

    const int k_channel = k.channel(key_head, lines), v_channel = v.channel(key_head, lines);
#pragma unroll 1
    for (; kv_tiles > 0; --kv_tiles) {
      const Walk now = walk;
      walk.advance();
      walk.describe(pipeline.following(stage));
      if (now.is_additional()) {
        load_kv_tile(batch, {0, 0, now.taken}, more_k, key_head * more_k.head, more_v,
                     key_head * more_v.head);
      } else {
        load_kv_tile(batch, now.at, k, k_channel, v, v_channel);
      }
    }
  }

  __device__ void load_kv_tile(int batch, const int (&at)[AXES], const Source& keys,
                               int key_channel, const Source& values, int value_channel) {
    keys.load(pipeline.keys(stage), pipeline.full(stage), p.box_rows(), batch, at, key_channel);
    stage = stage.next();
    pipeline.empty(stage).wait(stage.parity ^ 1);
    values.load(pipeline.values(stage), pipeline.full(stage), p.box_rows(), batch, at,
                value_channel);
  }
};

}  // namespace neighborhood
