/* Flash attention on Hopper with both products in 8 bits, from args.codes, for heads of size HEAD.
 *
 * Scores are int8 as in hopper_flash.cu, and the softmax's weights and the values are e4m3. That
 * spans too few powers of two for a whole row of weights, and the tensor cores keep too few bits of
 * its sums. So each step weighs its keys from its own largest score and starts its sums afresh,
 * and those are added to the row's in f32.
 *
 * Keys past the end need no mask. Their values count for nothing, and their score of 0 is that of
 * the centre, which the row's best key reaches. */
// variant for sm_90: HEAD=128
// variant for sm_90: HEAD=96
// variant for sm_90: HEAD=64
#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/softmax.cuh"

constexpr int GROUPS = FP8_FLASH_GROUPS, KEYS = FP8_FLASH_KEYS,
              VALUE_ROWS = HEAD + VALUE_EXTRA_ROWS;
constexpr int QUERY_BYTES = WGMMA_ROWS * CODE_ROW_BYTES, KEY_BYTES = KEYS * CODE_ROW_BYTES,
              VALUE_BYTES = VALUE_ROWS * KEYS;
constexpr int FILLER_ROW_BYTES = 64, FILLER_BYTES = KEYS * FILLER_ROW_BYTES;
constexpr int ROOM =
    (BUFFER_ROOM_BYTES - GROUPS * QUERY_BYTES - FILLER_BYTES) / (KEY_BYTES + VALUE_BYTES);

/* A buffer holds one step's keys, and then the values of the step before. */
typedef ring<ROOM, KEY_BYTES + VALUE_BYTES> step_ring;
typedef ring<1, QUERY_BYTES> query_ring;
constexpr int FILLER = step_ring::BYTES + GROUPS * QUERY_BYTES, BARRIERS = FILLER + FILLER_BYTES;

/* Of the largest e4m3 number. */
constexpr u32 LARGEST_CODE = 0x7e;

DEVICE query_ring queries_of(int group)
{
    return { shared_base() + step_ring::BYTES + group * QUERY_BYTES,
             shared_base() + BARRIERS + step_ring::BARRIER_BYTES +
                 group * query_ring::BARRIER_BYTES };
}

/* 64 queries for each warpgroup, from `row` on. */
struct tile {
    int query_head, key_head, row;
    u32 groups; /* a bit for each that has work */
};

/* If the last wave would leave half of the blocks idle, each of its tiles is cut in two. */
template <class Visit> DEVICE void each_tile(const attention_args &args, Visit visit)
{
    u32 down = tiles_of(args.queries, GROUPS * WGMMA_ROWS), count = args.query_heads * down;
    u32 last_wave = count % gridDim.x;
    u32 uncut = GROUPS * last_wave <= gridDim.x ? count - last_wave : count;

    for (u32 next = blockIdx.x; next < uncut + GROUPS * (count - uncut); next += gridDim.x) {
        u32 at = next < uncut ? next : uncut + (next - uncut) / GROUPS;
        u32 groups = next < uncut ? ~0u : 1u << (next - uncut) % GROUPS;
        int head = at / down, row = at % down * GROUPS * WGMMA_ROWS;
        int present = min(tiles_of(args.queries - row, WGMMA_ROWS), GROUPS);

        visit(tile{ head, head / (args.query_heads / args.kv_heads), row,
                    groups & (1u << present) - 1 });
    }
}

DEVICE void produce_steps(step_ring buffers, const attention_args &args, const tensor_map &key_map,
                          const tensor_map &value_map)
{
    int steps = tiles_of(args.keys, KEYS);

    each_tile(args, [&](tile t) {
        for (int step = 0; step <= steps; step++)
            buffers.fill((step < steps) * KEY_BYTES + (step > 0) * VALUE_BYTES, [&](u32 buffer,
                                                                                    barrier full) {
                if (step < steps)
                    load_box(buffer, full, key_map, t.key_head * CODE_ROW_BYTES, step * KEYS);
                if (step > 0)
                    load_box(buffer + KEY_BYTES, full, value_map, 0,
                             (t.key_head * steps + step - 1) * VALUE_ROWS);
            });
    });
}

DEVICE void produce_queries(int group, const attention_args &args, const tensor_map &map)
{
    query_ring queries = queries_of(group);

    each_tile(args, [&](tile t) {
        if (t.groups >> group & 1)
            queries.fill(QUERY_BYTES, [&](u32 buffer, barrier full) {
                load_box(buffer, full, map, t.query_head * CODE_ROW_BYTES,
                         t.row + group * WGMMA_ROWS);
            });
    });
}

/* Four numbers as bytes: rounded, and 0 where they are negative. */
DEVICE u32 byte_quad(u32 a, u32 b, u32 c, u32 d)
{
    u32 quad;

    asm("{ .reg .s32 a, b, c, d;"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"
        "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        "cvt.pack.sat.u8.s32.b32 %0, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, %0; }"
        : "=r"(quad)
        : "r"(a), "r"(b), "r"(c), "r"(d));
    return quad;
}

/* What a step's weights and values must be multiplied by: 2^peak for each row, and value_scale. */
struct step_scales {
    float peaks[2], value_scale;
};

/* A step's scores, from the tensor cores' sums to the weights.
 *
 * Converting whole numbers to f32 would be a fifth of a step's instructions. So a product of the
 * filler with itself first sets every sum to the f32 number START, whose last bit is worth a half.
 * Adding a score to those bits then makes the number START + score / 2. */
struct step_scores {
    static constexpr float START = 32 * FP8_MAX * FP8_MAX;
    u32 sums[KEYS / 2];

    METHOD void multiply(u32 queries, u32 keys)
    {
        operand<FILLER_ROW_BYTES> filler(shared_base() + FILLER);
        operand<CODE_ROW_BYTES> q(queries), k(keys);

        wgmma_fp8_bits(sums, filler.at(0), filler.at(0));
        UNROLL
        for (int bytes = 0; bytes < HEAD; bytes += 32)
            wgmma_int8(sums, q.at(bytes), k.at(bytes), true);
    }

    /* An e4m3 number's code rises by about eight for each power of two, so the weights' codes are a
     * linear function of the scores. Positive floats are ordered as their bits. */
    METHOD step_scales weigh(const float (&query_scales)[2], float2 tile_scales)
    {
        int most[4];
        float slopes[2], offsets[2];
        step_scales scales = { {}, tile_scales.y };

        UNROLL
        for (int i = 0; i < KEYS / 2; i++)
            most[i % 4] = i < 4 ? (int)sums[i] : max(most[i % 4], (int)sums[i]);
        UNROLL
        for (int h = 0; h < 2; h++) {
            float peak = lanes_max(__int_as_float(max(most[2 * h], most[2 * h + 1])), 4);
            float scale = query_scales[h] * (2 * tile_scales.x);

            scales.peaks[h] = (peak - START) * scale;
            slopes[h] = 8 * scale;
            offsets[h] = __fmaf_rd(-peak, slopes[h], LARGEST_CODE); /* the next code is NaN */
        }
        UNROLL
        for (int i = 0; i < KEYS / 2; i++)
            sums[i] = __float_as_uint(
                fmaf(__uint_as_float(sums[i]), slopes[i / 2 % 2], offsets[i / 2 % 2]));
        return scales;
    }

    /* No lane trades weights with another. The values' keys are in the order that this leaves. */
    METHOD void round(u32 (&weights)[KEYS / 32][4]) const
    {
        UNROLL
        for (int word = 0; word < KEYS / 8; word++) {
            const u32 *own = sums + word / 2 * 8 + word % 2 * 2;

            weights[word / 4][word % 4] = byte_quad(own[0], own[1], own[4], own[5]);
        }
    }
};

/* The sums of a lane's two rows. Their origin moves as in hopper_scores.cuh. */
struct row_sums {
    static constexpr float REACH = 16;
    float all[HEAD / 2] = {}, step[VALUE_ROWS / 2];
    running_softmax<false> softmax;

    METHOD void multiply(u32 (&weights)[KEYS / 32][4], u32 buffer)
    {
        operand<KEYS> values(buffer + KEY_BYTES);

        wgmma_fp8_gather<false>(step, weights[0], values.at(0));
        UNROLL
        for (int i = 1; i < KEYS / 32; i++)
            wgmma_fp8_gather<true>(step, weights[i], values.at(32 * i));
    }

    METHOD void add_step(const step_scales &scales)
    {
        bool passes[2] = { scales.peaks[0] - softmax.most[0] > REACH,
                           scales.peaks[1] - softmax.most[1] > REACH };
        float factors[2];

        if (__any_sync(WHOLE_WARP, passes[0] || passes[1])) {
            UNROLL
            for (int h = 0; h < 2; h++) {
                softmax.decay[h] = passes[h] ? power_of_two(softmax.most[h] - scales.peaks[h]) : 1;
                softmax.total[h] *= softmax.decay[h];
                softmax.most[h] = passes[h] ? scales.peaks[h] : softmax.most[h];
            }
            softmax.rescale(all);
        }
        UNROLL
        for (int h = 0; h < 2; h++) {
            factors[h] = power_of_two(scales.peaks[h] - softmax.most[h]);
            softmax.total[h] += factors[h] * step[HEAD / 2 + 2 * h];
            factors[h] *= scales.value_scale;
        }
        UNROLL
        for (int i = 0; i < HEAD / 2; i++)
            all[i] += factors[i / 2 % 2] * step[i];
    }
};

struct consumer {
    step_ring buffers;
    query_ring queries;

    /* Volatile, so that the load starts where it is written, well before its use. */
    DEVICE float2 fetch(const float2 *from)
    {
        float2 pair;

        asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];"
                     : "=f"(pair.x), "=f"(pair.y)
                     : "l"(from));
        return pair;
    }

    METHOD void score(step_scores &scores) const
    {
        wgmma_begin();
        scores.multiply(queries.buffer(), buffers.buffer());
        wgmma_commit();
    }

    METHOD void hand_back()
    {
        step_ring::release(buffers.empty());
        buffers.advance();
    }

    template <class Sums> METHOD void finish(Sums &sums)
    {
        wgmma_wait<0>();
        pin(sums);
        hand_back();
    }

    METHOD void sit_out(const attention_args &args)
    {
        for (int step = 0; step <= tiles_of(args.keys, KEYS); step++) {
            buffers.wait_full();
            hand_back();
        }
    }

    /* `row` is the warp's first. A step's scores are weighed while the values of the step before
     * are multiplied. */
    METHOD void attend(const attention_args &args, tile t, int row)
    {
        int steps = tiles_of(args.keys, KEYS);
        const float2 *of_queries =
            (const float2 *)args.codes.q_scales + (i64)t.query_head * args.queries;
        /* threadIdx.y is 0, but keeps these out of uniform registers, whose loads would wait. */
        const float2 *of_steps =
            (const float2 *)args.codes.k_scales + t.key_head * steps + threadIdx.y;
        float2 tile_scales = fetch(of_steps);
        float query_scales[2];
        u32 weights[KEYS / 32][4];
        step_scores scores;
        row_sums sums;

        UNROLL
        for (int h = 0; h < 2; h++)
            query_scales[h] =
                __ldg(&of_queries[min(row + lane_index() / 4 + 8 * h, args.queries - 1)].x);
        queries.wait_full();
        buffers.wait_full();
        score(scores);
        finish(scores.sums);
        step_scales earlier = scores.weigh(query_scales, tile_scales);
        scores.round(weights);
        buffers.wait_full();
#pragma unroll 1
        for (int step = 1; step < steps; step++) {
            step_ring next = buffers;

            next.advance();
            tile_scales = fetch(of_steps + step);
            pin(weights);
            score(scores);
            sums.multiply(weights, buffers.buffer());
            wgmma_commit();
            wgmma_wait<1>();
            pin(scores.sums);
            step_scales scales = scores.weigh(query_scales, tile_scales);
            pin(scores.sums);
            /* Here, its branch keeps the assembler from moving the weighing below the wait. */
            next.wait_full();
            finish(sums.step);
            scores.round(weights);
            sums.add_step(earlier);
            earlier = scales;
        }
        query_ring::release(queries.empty());
        queries.advance();
        pin(weights);
        wgmma_begin();
        sums.multiply(weights, buffers.buffer());
        wgmma_commit();
        finish(sums.step);
        sums.add_step(earlier);
        sums.softmax.store(sums.all, args, row, t.query_head * HEAD, HEAD);
    }
};

KERNEL void __launch_bounds__((GROUPS + 1) * GROUP_THREADS, 1)
    hopper_flash_fp8(const __grid_constant__ attention_args args, MAP_PARAMETER query_map,
                     MAP_PARAMETER key_map, MAP_PARAMETER value_map)
{
    step_ring buffers = { shared_base(), shared_base() + BARRIERS };
    int warp = warp_index();

    if (threadIdx.x == 0) {
        buffers.init(GROUPS * GROUP_WARPS);
        for (int group = 0; group < GROUPS; group++)
            queries_of(group).init(GROUP_WARPS);
    }
    for (int at = 4 * threadIdx.x; at < FILLER_BYTES; at += 4 * blockDim.x)
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(shared_base() + FILLER + at),
                     "n"(LARGEST_CODE * 0x01010101)
                     : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    publish_barriers<1>();
    if (warp < GROUP_WARPS) {
        give_up_registers<24>();
        if (!elected())
            return;
        if (warp == GROUP_WARPS - 1)
            produce_steps(buffers, args, key_map, value_map);
        else if (warp < GROUPS)
            produce_queries(warp, args, query_map);
    } else {
        take_registers<240>();
        int group = warp / GROUP_WARPS - 1;
        consumer own = { buffers, queries_of(group) };

        each_tile(args, [&](tile t) {
            if (t.groups >> group & 1)
                own.attend(args, t, t.row + 16 * (warp - GROUP_WARPS));
            else
                own.sit_out(args);
        });
    }
}
