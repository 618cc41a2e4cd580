/* The tile instructions of Intel's AMX. The `softamx` variants get a scalar model of them, after Intel's manual, which
 * stops the process where the hardware would fault. Tile numbers must be literals. */
#ifndef FASTCONV_AMX_H
#define FASTCONV_AMX_H

#include "simd/simd.h"

/* What ldtilecfg reads. */
typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} fc_tile_shapes;

#if defined(FC_DOT_amx8) || defined(FC_DOT_amxbf16)

/* GCC's intrinsics do not tell the compiler which memory these touch. */
#define fc_configure_tiles(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(*(const fc_tile_shapes*)(shapes)))
#define fc_release_tiles() __asm__ volatile("tilerelease")
#define fc_load_tile(tile, p, step) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(p), "r"((ptrdiff_t)(step)) : "memory")
#define fc_store_tile(tile, p, step) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(p), "r"((ptrdiff_t)(step)) : "memory")
#ifdef FC_DOT_amx8
#define FC_TILE_DOT "tdpbusd" /* a is unsigned, b is signed */
#else
#define FC_TILE_DOT "tdpbf16ps"
#endif
#define fc_multiply_tiles(c, a, b) __asm__ volatile(FC_TILE_DOT " %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)

#else

static _Thread_local struct {
    fc_tile_shapes shapes;
    uint8_t data[8][16][64];
} fc_tiles;

static void fc_require(int holds) {
    if (!holds) __builtin_trap();
}

static void fc_configure_tiles(const fc_tile_shapes* shapes) {
    fc_require(shapes->palette == 1 && shapes->start_row == 0);
    for (int i = 0; i < 14; i++) fc_require(shapes->reserved[i] == 0);
    for (int i = 0; i < 16; i++) {
        fc_require(shapes->rows[i] <= (i < 8 ? 16 : 0) && shapes->row_bytes[i] <= (i < 8 ? 64 : 0));
        fc_require(!shapes->rows[i] == !shapes->row_bytes[i]);
    }
    memset(&fc_tiles, 0, sizeof fc_tiles);
    fc_tiles.shapes = *shapes;
}

static void fc_release_tiles(void) { fc_tiles.shapes = (fc_tile_shapes){0}; }

static int fc_tile_rows(int tile) {
    fc_require(fc_tiles.shapes.rows[tile] > 0 && fc_tiles.shapes.row_bytes[tile] % 4 == 0);
    return fc_tiles.shapes.rows[tile];
}

static void fc_load_tile(int tile, const void* p, ptrdiff_t step) {
    for (int row = 0; row < fc_tile_rows(tile); row++)
        memcpy(fc_tiles.data[tile][row], (const char*)p + row * step, fc_tiles.shapes.row_bytes[tile]);
}

static void fc_store_tile(int tile, void* p, ptrdiff_t step) {
    for (int row = 0; row < fc_tile_rows(tile); row++)
        memcpy((char*)p + row * step, fc_tiles.data[tile][row], fc_tiles.shapes.row_bytes[tile]);
}

#ifdef FC_DOT_softamx8
static void fc_add_row(uint8_t* sum, const uint8_t* a, const uint8_t* b, int words) {
    uint32_t total;
    memcpy(&total, sum, 4);
    for (int i = 0; i < 4 * words; i++) total += (uint32_t)(a[i] * (int8_t)b[i / 4 * 64 + i % 4]);
    memcpy(sum, &total, 4);
}
#else
static float fc_term(const uint8_t* p) {
    uint32_t bits = (uint32_t)p[0] << 16 | (uint32_t)p[1] << 24;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* The even and the odd terms are summed apart. Unlike the hardware it keeps denormals, so it stands in for that
 * where they could count. */
static void fc_add_row(uint8_t* sum, const uint8_t* a, const uint8_t* b, int words) {
    float total, halves[2] = {0, 0};
    memcpy(&total, sum, 4);
    for (int i = 0; i < 2 * words; i++)
        halves[i % 2] += fc_term(a + 2 * i) * fc_term(b + i / 2 * 64 + i % 2 * 2);
    total += halves[0] + halves[1];
    memcpy(sum, &total, 4);
}
#endif

static void fc_multiply_tiles(int c, int a, int b) {
    const uint16_t* bytes = fc_tiles.shapes.row_bytes;
    fc_require(c != a && c != b && a != b && fc_tile_rows(c) == fc_tile_rows(a));
    fc_require(bytes[a] == 4 * fc_tile_rows(b) && bytes[c] == bytes[b]);
    for (int row = 0; row < fc_tile_rows(c); row++)
        for (int at = 0; at < bytes[c]; at += 4)
            fc_add_row(fc_tiles.data[c][row] + at, fc_tiles.data[a][row], (uint8_t*)fc_tiles.data[b] + at, bytes[a] / 4);
}

#endif
#endif
