#pragma once

/* Compile a function for wider vectors too; the loader picks what the processor has. */
#ifdef __x86_64__
#define VECTOR_CLONES __attribute__((target_clones("avx2", "default")))
#else
#define VECTOR_CLONES
#endif
