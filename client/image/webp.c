#include <stdlib.h>
#include <string.h>
#include <webp/decode.h>
#include <webp/demux.h>
#include <webp/encode.h>

#include "client/image/formats.h"

static int read_orientation(const uint8_t *bytes, size_t length)
{
    WebPDemuxer *container = WebPDemux(&(WebPData){ bytes, length });
    WebPChunkIterator exif;
    int orientation = 0;

    if (container && WebPDemuxGetChunk(container, "EXIF", 1, &exif)) {
        orientation = exif.chunk.size ? exif_orientation(exif.chunk.bytes, exif.chunk.size) : 0;
        WebPDemuxReleaseChunkIterator(&exif);
    }
    WebPDemuxDelete(container);
    return orientation;
}

enum status decode_webp(const uint8_t *bytes, size_t length, struct decoded *out, struct error *err)
{
    WebPBitstreamFeatures header;

    if (WebPGetFeatures(bytes, length, &header) != VP8_STATUS_OK)
        return fail(err, ST_INVALID, "the WebP's header is damaged");
    if (header.has_animation)
        return fail(err, ST_INVALID, "the WebP is an animation; save one frame of it");
    TRY(decoded_begin(out, header.width, header.height, err));
    if (out->header_only)
        return ST_OK;
    if (!WebPDecodeRGBAInto(bytes, length, out->image.pixels, image_bytes(&out->image),
                            4 * header.width))
        return fail(err, ST_INVALID, "the WebP is damaged or cut short");
    out->orientation = read_orientation(bytes, length);
    return ST_OK;
}

enum status encode_webp(const struct image *image, const struct image_encoding *how,
                        struct bytes *out, struct error *err)
{
    int width = (int)image->width, height = (int)image->height, row = width * (int)image->channels;
    bool alpha = image->channels == 4;
    uint8_t *data = NULL;
    size_t length;

    if (how->quality == 100)
        length = (alpha ? WebPEncodeLosslessRGBA : WebPEncodeLosslessRGB)(image->pixels, width,
                                                                          height, row, &data);
    else
        length = (alpha ? WebPEncodeRGBA : WebPEncodeRGB)(image->pixels, width, height, row,
                                                          (float)how->quality, &data);
    if (!length)
        return fail(err, ST_INVALID, "cannot make a WebP of %dx%d", width, height);
    out->data = malloc(length);
    if (out->data)
        memcpy(out->data, data, out->length = length);
    WebPFree(data);
    return out->data ? ST_OK : fail_no_memory(err);
}
