/* What the host tells the attention, convolution and product kernels, and their tiles' sizes. */
#pragma once

#include "kernels/cuda/device/tensor.h"

enum { HOPPER_SHARED_BYTES = 227 << 10, WGMMA_ROWS = 64 };

/* Queries and centred keys in rotated int8. Each head takes CODE_ROW_BYTES of a row, whatever its
 * size. A code of q times one of k, times their scales, is a score's share in powers of two.
 * Beside each scale is the scaled length of the query, or of the tile's longest key.
 *
 * hopper_flash_fp8.cu needs no lengths. It has the values in e4m3, with each tile's scale beside
 * its keys'. They lie on their side, as [heads][tiles][size + VALUE_EXTRA_ROWS][FP8_FLASH_KEYS].
 * The first extra row is 1 for each key that exists and all else is 0, so that their product also
 * sums the weights as they were rounded. value_key() in attention_codes.cu orders a tile's keys. */
struct attention_codes {
    struct tensor q, k, v;
    unsigned long long q_scales; /* f32 [heads][queries][2] */
    unsigned long long k_scales; /* f32 [heads][tiles of keys][2] */
    unsigned long long centres;  /* f32 [heads][size], taken off the keys */
};

enum { CODE_ROW_BYTES = 128, CODE_THREADS = 256 };
enum { FP8_FLASH_GROUPS = 2, FP8_FLASH_KEYS = CODE_ROW_BYTES, VALUE_EXTRA_ROWS = 8 };

/* One sequence. A row of kv holds the key heads, then the value heads. */
struct attention_args {
    struct tensor q, kv, out;
    struct tensor ranges; /* i32 [queries, 2], or absent */
    int queries, keys;
    int query_heads, kv_heads, size;
    int causal;
    float scale, softcap;
    struct attention_codes codes; /* or zeros */
};

enum {
    FLASH_ROWS = 128, /* queries of a block */
    FLASH_KEYS = 64,
    FLASH_PAD_BYTES = 16,    /* after each row in shared memory, to spread rows over the banks */
    FLASH_WIDE_VALUES = 256, /* columns of the result that a block of the wide kernel makes */
    FLASH_WIDE_BUFFERS = 3,
    PLAIN_ATTENTION_WARPS = 4,
};

/* A convolution is computed at each place of a grid, once for each phase. Tap t of an axis reads
 * the image at place * stride + first + t * dilation.
 *
 * Tensor cores take their weights in bf16, as tiles that are copied to shared memory as they are:
 *     [phase][block of output channels][slice of input channels][tap x][tap y][row][CONV_SLICE]
 * conv_row_channel() orders a tile's rows, and conv_swizzle() a row's four chunks of 16 bytes.
 * The plain kernel takes f32 [tap y][tap x][input channel][output channel]. */
struct conv_args {
    struct tensor image, add, out;
    unsigned long long weights, bias; /* the bias is f32, or 0 */
    int height, width;                /* of the image */
    int grid_height, grid_width;
    int channels_in, channels_out;
    int side, first, stride, dilation;
    /* 1; or 4, when phase 2 dy + dx of place (y, x) makes the pixel (2y + dy, 2x + dx), and
     * kernels of side 2 start dy and dx further on. */
    int phases;
    int doubled; /* the plain kernel reads the image as if it were twice the size */
    /* Hopper's kernel can leave float2 (sum, sum of squares) of the result here, as
     * [channels_out / CONV_SUM_CHANNELS][blocks that have those channels][HOPPER_CONV_WARPS]. */
    unsigned long long sums;
};

enum {
    CONV_SLICE = 32,
    CONV_ROW_BYTES = 2 * CONV_SLICE,
    CONV_PIXELS = 128, /* of a block of the portable kernel */
    CONV_BUFFERS = 4,
    PLAIN_CONV_TILE = 64,  /* pixels, and output channels, of a block */
    HOPPER_CONV_SIDE = 16, /* a tile is a square of pixels */
    HOPPER_CONV_WARPS = 8,
    CONV_SUM_CHANNELS = 4,
    HOPPER_CONV_MAX_DILATION = 4,
    HOPPER_CONV_PATCH_BYTES =
        (HOPPER_CONV_SIDE + 2 * HOPPER_CONV_MAX_DILATION) * HOPPER_CONV_SIDE * CONV_ROW_BYTES,
};

/* A thread holds 2 adjacent columns of every 8 of a product. With the rows of the weights in this
 * order, those are 8 adjacent channels of every 32, which it can store at once. */
static inline int conv_row_channel(int row)
{
    return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2;
}

/* Where a row's chunk lies: the copy engine's 64-byte swizzle, which also suits ldmatrix. */
static inline int conv_swizzle(int row, int chunk)
{
    return chunk ^ (row >> 1 & 3);
}

/* out = add + gate * act(x_scale * (x weight^T) * weight_scale + bias). Scales, bias and gate are
 * f32, or 0; `add` is absent, or of out's dtype. */
struct product_args {
    unsigned long long x_scale, weight_scale, bias, gate;
    struct tensor add, out;
    int rows, cols; /* of out */
    /* For OP_QK_ROPE on the result: its f32 table and gains, and how many heads are q, and q or k.
     */
    struct tensor table;
    unsigned long long q_gain, k_gain;
    int query_heads, turned_heads;
    float eps;
};

/* One product, or two whose weights have one shape. The second's lines of tiles follow the first's,
 * but where both end in short tiles, those may share a line. A place is a cluster's share of one.
 */
struct product_pair {
    struct product_args each[2];
    int depth;
    int down[2];  /* each one's lines */
    int all_down; /* their sum, or one less */
    int band;     /* tiles go this far down and then across, to meet in the cache */
    /* The first `uncut` places make whole waves. Each of the rest is cut into `pieces` by its
     * strips, so that more blocks share the last wave. */
    int uncut, pieces;
};

enum {
    PRODUCT_STRIPS = 3,
    PRODUCT_WIDTH = 128,     /* rows of the weight in a tile, but under a rope */
    PRODUCT_ROW_BYTES = 128, /* of each operand, in one buffer */
    PRODUCT_BOX_ROWS = 16,   /* a warp stores its results in boxes */
    PRODUCT_BOX_COLS = 64,
};
