#include <spng.h>

#include "base/size.h"
#include "client/image/formats.h"

static enum status damaged(int code, struct error *err)
{
    return fail(err, ST_INVALID, "the PNG is damaged: %s",
                code == SPNG_IO_EOF ? "it is cut short" : spng_strerror(code));
}

static enum status read_pixels(spng_ctx *context, struct decoded *out, struct error *err)
{
    struct spng_ihdr header;
    struct spng_exif exif;

    int code = spng_get_ihdr(context, &header);
    if (code)
        return damaged(code, err);
    TRY(decoded_begin(out, header.width, header.height, err));
    if (out->header_only)
        return ST_OK;
    code = spng_decode_image(context, out->image.pixels, image_bytes(&out->image), SPNG_FMT_RGBA8,
                             SPNG_DECODE_TRNS);
    if (code)
        return damaged(code, err);
    spng_decode_chunks(context); /* EXIF may follow the pixels; damage there costs none of them */
    if (spng_get_exif(context, &exif) == 0)
        out->orientation = exif_orientation((const uint8_t *)exif.data, exif.length);
    return ST_OK;
}

enum status decode_png(const uint8_t *bytes, size_t length, struct decoded *out, struct error *err)
{
    spng_ctx *context = spng_ctx_new(0);

    if (!context)
        return fail_no_memory(err);
    spng_set_chunk_limits(context, 64 * MIB, 128 * MIB); /* text and profiles, once inflated */
    spng_set_png_buffer(context, bytes, length);
    enum status status = read_pixels(context, out, err);
    spng_ctx_free(context);
    return status;
}
