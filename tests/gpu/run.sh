#!/bin/bash
# Runs every test that needs a card, and sums up with times. A failure does not stop the others.
#
# usage: tests/gpu/run.sh BUILD PYTHON [LOGS]
#
# BUILD is a built folder, PYTHON has pytest, and LOGS gets each job's output (default: BUILD/gpu-logs).
# The tests mostly wait for processes to start and kernels to compile, so jobs run side by side, as
# many as the processors and the card's memory allow.
set -u
if (($# < 2 || $# > 3)); then
    echo "usage: $0 BUILD PYTHON [LOGS]" >&2
    exit 2
fi
build=$(realpath -e "$1") || exit 2
python=$(command -v "$2") || { echo "$0: cannot find $2" >&2; exit 2; }
python=$(realpath -s "$python")
logs=$(realpath -m "${3:-$build/gpu-logs}")
mkdir -p "$logs" && cd "$(dirname "$0")/../.." || exit 2

readonly JOB_LIMIT_S=400 SMALL_GIB=3 LARGE_GIB=10 SMALL_JOBS=10 SHARING_A_SERVER=12 ALONE=1000000
card_mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null)
[[ $card_mib =~ ^[0-9]+$ ]] || card_mib=0 # if unknown, one job at a time
room_gib=$((card_mib / 1024 - 4))
processors=$(nproc)

# The most that a test holds on the card, in GiB. A test that is not listed counts as Z-Image.
gib_of() {
    case $1 in
    *test_recovery.py*) echo $ALONE ;; # these fill the card, or time a kill by an earlier job
    *long_prompts*qwen-image*) echo 57 ;;
    *split_guidance*z-image* | *test_4096x4096* | *full_size_edit*qwen-edit*) echo 40 ;;
    *long_prompts*krea2*) echo 37 ;;
    *full_size_edit*qwen-2.1*) echo 32 ;;
    *full_size_edit*7G*) echo 10 ;;
    *nor_streaming*flux2-klein-int8* | *nor_streaming*flux3*) echo 16 ;;
    *nor_streaming*) echo 25 ;; # streamed weights take about as much of the host
    *full_size_edit* | *two_streams*klein*) echo 21 ;;
    *test_two_dit_workers* | *do_not_fit_together* | *split_guidance*lumina2*) echo 22 ;;
    *long_prompts*lumina2* | *tiles_test) echo 18 ;;
    *test_hosts_on_card.py*pinned*) echo 14 ;;
    *test_decode.py* | *test_doctor.py* | *_test) echo 6 ;;
    *test_workers.py*survive* | *split_guidance* | *test_hosts_on_card.py*) echo 4 ;;
    *test_references.py* | *test_layouts.py* | *test_swaps.py* | *adapters_on_card*) echo $SMALL_GIB ;;
    *test_samplers.py* | *test_edits.py* | *test_controlnet* | *a_lora_in_int8*) echo 4 ;;
    *) echo 28 ;;
    esac
}

names=() needs=() commands=()
add_job() { # NAME GIB COMMAND...
    names+=("$1") needs+=("$2")
    shift 2
    commands+=("$(printf '%q ' "$@")")
}

for source in tests/gpu/*_test.c; do
    name=$(basename "$source" .c)
    program=$build/tests/gpu/$name
    if [[ $name == ops_test ]] && modes=$("$program" --list); then
        for mode in $modes; do
            add_job "$name $mode" 1 "$program" "$mode"
        done
    else
        add_job "$name" "$(gib_of "$name")" "$program"
    fi
done

# A large test is a job of its own. The small ones are dealt out like cards.
pytest=("$python" -m pytest -q -p no:cacheprovider --build "$build" --device cuda:0)
files=(tests/gpu tests/system/weights/test_layouts.py)
small=()
listing=$("${pytest[@]}" --collect-only "${files[@]}" 2>&1) ||
    add_job "collecting the tests" 0 "${pytest[@]}" --collect-only "${files[@]}"
while read -r test; do
    gib=$(gib_of "$test")
    if ((gib == SMALL_GIB)); then
        small+=("$test")
    else
        add_job "${test##*::test_}" "$gib" "${pytest[@]}" "$test"
    fi
done < <(grep '^tests/[^ ]*::' <<<"$listing")
hands=() turn=0
for i in "${!small[@]}"; do
    hands[turn % SMALL_JOBS]+=${small[i]}$'\n'
    [[ ${small[i]} == *::test_generate_in_* ]] && ((i % SHARING_A_SERVER)) || turn=$((turn + 1))
done
for dealt in "${hands[@]}"; do
    mapfile -t hand <<<"${dealt%$'\n'}"
    add_job "${#hand[@]} tests of small models" $SMALL_GIB "${pytest[@]}" "${hand[@]}"
done

declare -A running=() # from a process to its job
began=() summary=() failed=()
held_gib=0
trap 'kill "${!running[@]}" 2>/dev/null; wait; exit 130' INT TERM

# The op tests take longest, so they go first. Large jobs follow, the largest first: they can only
# run a few at a time, and would otherwise be left until small ones no longer fill the gaps.
mapfile -t order < <(for job in "${!names[@]}"; do
    rank=$((needs[job] < LARGE_GIB ? 0 : needs[job]))
    [[ ${names[job]} == ops_test* ]] && rank=$ALONE
    echo "$rank $job"
done | sort -s -k1,1nr | cut -d' ' -f2)

# The first waiting jobs that fit. Anything fits an idle card, but those that need one go last.
start_jobs() {
    local job
    for job in "${order[@]}"; do
        [[ -v began[job] ]] && continue
        ((needs[job] == ALONE && $1 == 0)) && continue
        ((${#running[@]} == 0 || (${#running[@]} < processors && held_gib + needs[job] <= room_gib))) ||
            continue
        eval "timeout -k 10 $JOB_LIMIT_S ${commands[job]} </dev/null >\"\$logs/$job.log\" 2>&1 &"
        running[$!]=$job began[job]=$SECONDS
        held_gib=$((held_gib + needs[job]))
    done
}

end_job() { # PROCESS
    local job=${running[$1]} verdict=ok
    wait "$1" || verdict=FAIL failed+=("$job")
    unset "running[$1]"
    held_gib=$((held_gib - needs[job]))
    printf -v "summary[job]" '%-4s %3d s from %3d s  %2d.log  %s' $verdict \
        $((SECONDS - began[job])) "${began[job]}" "$job" "${names[job]}"
    echo "${summary[job]}"
}

for alone in 0 1; do
    start_jobs $alone
    while ((${#running[@]})); do
        sleep 0.1
        for process in "${!running[@]}"; do
            kill -0 "$process" 2>/dev/null || end_job "$process"
        done
        start_jobs $alone
    done
done

for job in "${failed[@]}"; do
    printf '\n==== %s\n' "${summary[job]}"
    tail -n 12 "$logs/$job.log" | cut -c 1-200
done
printf '\n%d of %d jobs passed in %d s. Their output is in %s.\n' \
    $((${#names[@]} - ${#failed[@]})) ${#names[@]} $SECONDS "$logs"
((${#failed[@]} == 0))
