#include "kernels/cpu/host.h"

#include <ctype.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/size.h"
#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* The numbers after `key` on the first line that starts with it. Returns how many of the two there
 * are: none in a missing file, or for "max" and "-1", which mean no limit. */
static int read_numbers(const char *folder, const char *name, const char *key, uint64_t out[2])
{
    char path[PATH_MAX], line[256];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return 0;
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    int count = 0;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        for (char *at = line + strlen(key); count < 2; count++) {
            at += strspn(at, " \t");
            if (!isdigit((unsigned char)*at))
                break;
            out[count] = strtoull(at, &at, 10);
        }
        break;
    }
    fclose(file);
    return count;
}

static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t absent)
{
    uint64_t numbers[2];
    return read_numbers(folder, name, key, numbers) ? numbers[0] : absent;
}

static uint64_t group_threads(const char *folder)
{
    uint64_t quota[2]; /* microseconds, and in how many */
    if (read_numbers(folder, "cpu.max", "", quota) < 2) {
        quota[0] = read_number(folder, "cpu.cfs_quota_us", "", 0);
        quota[1] = read_number(folder, "cpu.cfs_period_us", "", 0);
    }
    return quota[0] && quota[1] ? ceil_div(quota[0], quota[1]) : UINT64_MAX;
}

static uint64_t group_bytes(const char *folder)
{
    static const struct {
        const char *limit, *usage, *active, *inactive;
    } versions[] = {
        { "memory.max", "memory.current", "active_file ", "inactive_file " },
        { "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
          "total_inactive_file " },
    };
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        uint64_t limit = read_number(folder, versions[i].limit, "", UINT64_MAX);
        if (limit == UINT64_MAX)
            continue;
        /* Cached files, mapped weights among them, give way to new memory. */
        uint64_t cached = read_number(folder, "memory.stat", versions[i].active, 0) +
                          read_number(folder, "memory.stat", versions[i].inactive, 0);
        uint64_t usage = read_number(folder, versions[i].usage, "", 0);
        return limit - MIN(limit, usage - MIN(usage, cached));
    }
    return UINT64_MAX;
}

/* The least that any of this process's groups, or their ancestors, allows. */
static uint64_t tightest_group(const char *root, uint64_t (*allowance)(const char *folder))
{
    char folder[PATH_MAX], line[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
    FILE *file = fopen(folder, "re");
    if (!file)
        return UINT64_MAX;
    uint64_t least = UINT64_MAX;
    while (fgets(line, sizeof line, file)) { /* "4:memory:/a/b", or in version 2 "0::/a/b" */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        char *group = strsep(&rest, "\n");
        for (char *end = group ? strchr(group, '\0') : NULL; end; end = strrchr(group, '/')) {
            *end = '\0';
            if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, group) <
                (int)sizeof folder) {
                uint64_t allowed = allowance(folder);
                least = MIN(least, allowed);
            }
        }
    }
    fclose(file);
    return least;
}

int host_threads(const char *root)
{
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota = tightest_group(root, group_threads);
    return MIN((uint64_t)MAX(count, 1), quota);
}

uint64_t host_available_bytes(const char *root)
{
    uint64_t machine =
        size_mul(read_number(root, "proc/meminfo", "MemAvailable:", UINT64_MAX), KIB);
    uint64_t group = tightest_group(root, group_bytes);
    return MIN(machine, group);
}

#ifdef __x86_64__
static bool has_amx(void)
{
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & AMX_BF16) && (d & AMX_TILE);
}

/* Linux lends the tile registers only to a process that asks. */
static bool amx_granted(void)
{
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

int cpu_kernel_sets(const struct cpu_kernels *sets[CPU_MAX_KERNEL_SETS])
{
    int count = 0;
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
    bool amx = bf16 && has_amx();
    if (amx && amx_granted())
        sets[count++] = &cpu_amx;
    if (bf16 && !amx)
        sets[count++] = &cpu_avx512_bf16;
    if (avx512)
        sets[count++] = &cpu_avx512;
    if (amx) /* these processors multiply bf16 vectors more slowly than f32 ones */
        sets[count++] = &cpu_avx512_bf16;
    if (avx2)
        sets[count++] = &cpu_avx2;
#endif
    sets[count++] = &cpu_portable;
    return count;
}
