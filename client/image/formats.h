/* One decoder and one encoder for each format, for image.c alone. */
#pragma once

#include "client/image/image.h"

/* RGBA as stored, and the EXIF orientation (1 to 8) that would turn it upright. On failure the
 * caller still releases the image. */
struct decoded {
    struct image image;
    int orientation;
    bool header_only; /* set by the caller: give the image its size, and no pixels */
};

/* For a decoder that has read the header. */
enum status decoded_begin(struct decoded *decoded, uint32_t width, uint32_t height,
                          struct error *err);

enum status decode_png(const uint8_t *bytes, size_t length, struct decoded *out, struct error *err);
enum status decode_jpeg(const uint8_t *bytes, size_t length, struct decoded *out,
                        struct error *err);
enum status decode_webp(const uint8_t *bytes, size_t length, struct decoded *out,
                        struct error *err);

enum status encode_png(const struct image *image, const struct image_encoding *how,
                       struct bytes *out, struct error *err);
/* These two take 3 channels, and WebP 4 as well. */
enum status encode_jpeg(const struct image *image, const struct image_encoding *how,
                        struct bytes *out, struct error *err);
enum status encode_webp(const struct image *image, const struct image_encoding *how,
                        struct bytes *out, struct error *err);

/* From an EXIF block, with or without its "Exif" prefix; 0 if it gives none. */
int exif_orientation(const uint8_t *bytes, size_t length);
