#!/bin/sh
# All that etrain runs on a Slurm cluster. Usage: job.sh ACTION PATH ARGUMENT...
#
# A chain is a job and its successors. Its folder is FOLDER/jobs/LEDGER/FIRST-NODE:
#   job.sh, settings                      as the provisioner made them, like these:
#   nodes, partition, expires_at          for listings
#   files/                                for the command; deleted when the last job has ended
#   N/                                    the Nth job, and its working directory for Slurm:
#     id, started, reason, ended          its record, which outlasts Slurm's own
#     output, notice, RANK/               its log, its time limit once that is near, its nodes
action=$1 chain=$2
shift 2

# A job's own variables would confine the next job or step, and mislead a training script.
forget_slurm() {
    for name in $(env | sed -En 's/^((SLURMD?|SRUN|SQUEUE|SCANCEL|SINFO)_[A-Z0-9_]*)=.*/\1/p'); do
        case $name in SLURM_CONF | SLURM_CONF_SERVER) ;; *) unset "$name" ;; esac
    done
    # These stand for options that partition.py refuses.
    unset SBATCH_ARRAY_INX SBATCH_CLUSTERS SBATCH_ERROR SBATCH_NO_KILL SBATCH_WAIT
}

# Prints the ids of unfinished jobs whose folders match the pattern $1 in this chain.
unfinished() {
    queue=$(squeue --me --all --noheader --format='%i %Z') || return
    echo "$queue" | while read -r id folder; do
        # shellcheck disable=SC2254
        case $folder in "$chain"/$1) echo "$id" ;; esac
    done
}

# Submits job number $1, unless that has been done.
submit() (
    job=$chain/$1
    [ ! -s "$job/id" ] || exit 0
    forget_slurm
    id=$(unfinished "$1") || exit
    if [ -z "$id" ]; then
        # Sets nodes, command, expires_at, minutes and, as "$@", the options of sbatch.
        . "$chain/settings"
        left=$((expires_at - $(date +%s)))
        # With enough to spare that the expiry comes before the warning of the time limit.
        [ "$minutes" -lt $((left / 60 + 8)) ] || minutes=$((left / 60 + 8))
        warning=$((minutes < 20 ? minutes * 15 : 300))
        mkdir -p "$job" || exit
        # The deadline takes the job out of the queue if it has not started by the expiry.
        id=$(sbatch --parsable --signal="B:USR1@$warning" "$@" --time="$minutes" --no-requeue \
            --deadline="now+$((left + minutes * 60 + 60))" --chdir="$job" --output=output \
            "$chain/job.sh" batch "$chain" "${job##*/}") || exit
    fi
    echo "${id%%;*} $(date +%s)" >"$job/id"
)

# Deletes what job number $1 has left, and the chain's files unless a later job needs them.
close() {
    for node in "$chain/$1"/[0-9]*; do
        [ ! -d "$node" ] || mv "$node" "$chain/$1/deleted-${node##*/}"
    done
    for owner in "${chain%/*}"/running/*/.owner; do
        case $(readlink "$owner") in "$chain/$1"/*) mv "${owner%/*}" "$chain/$1/deleted-$$" ;; esac
    done
    for other in "$chain"/[0-9]*; do
        [ "${other##*/}" -le "$1" ] || [ ! -s "$other/id" ] || [ -e "$other/ended" ] || return 0
    done
    rm -rf "$chain/files"
}

# The job's script, which runs on its first node.
batch() {
    number=$1 next=$(($1 + 1)) warned= cancelled=
    trap 'warned=yes' USR1
    trap 'cancelled=yes' TERM
    # The same job may have been submitted twice, if sbatch timed out.
    [ ! -e ended ] && (set -C && : >notice) || exit 0
    [ -s id ] || echo "$SLURM_JOB_ID $(date +%s)" >id
    if [ "$number" = 1 ] || { wait_for_predecessor && [ -e "$chain/files/continue" ]; }; then
        run_nodes
    fi
    if [ ! -e "$chain/files/continue" ] && [ -s "$chain/$next/id" ]; then
        scancel "$(cut -d' ' -f1 "$chain/$next/id")" && date +%s >"$chain/$next/ended"
    fi
    close "$number"
    rm -rf deleted-*
    date +%s >ended
}

# Slurm starts a job while the one before it is completing, and may still be saving.
# After a node has failed, that state can last for hours.
wait_for_predecessor() {
    for _ in $(seq 60); do
        [ ! -e "$chain/$((number - 1))/ended" ] || break
        ids=$(unfinished $((number - 1))) && [ -z "$ids" ] && break
        sleep 5
    done
    return 0
}

run_nodes() {
    hosts= rank=0
    for name in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        address=$(sinfo --all --noheader --nodes="$name" --format=%o | head -n 1)
        hosts="$hosts $name=${address:-$name}"
        # Before `started`, since commands may enter a node as soon as it is listed as running.
        mkdir "$rank" || return
        rank=$((rank + 1))
    done
    echo "$(date +%s)$hosts" >started
    # shellcheck disable=SC2086
    srun --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        --mpi=none --kill-on-bad-exit=1 --wait=0 --export=ALL --input=none \
        sh "$chain/job.sh" node "$chain" "$number" $hosts &
    step=$!
    # What a predecessor had no time to delete.
    [ "$number" = 1 ] || { close $((number - 1)) && rm -rf "$chain/$((number - 1))"/deleted-*; }
    while kill -0 "$step" 2>/dev/null; do
        if [ "$warned" = yes ]; then
            warned=handled
            echo TIMEOUT >reason
            end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
            echo "${end:-$(($(date +%s) + 60))}" >notice
            queue_successor
        fi
        if [ "$cancelled" = yes ]; then
            cancelled=handled
            follow_up # now, since a slow save or a dead node keeps the step until SIGKILL
        fi
        wait "$step"
    done
    follow_up
}

# Records why Slurm ends the job, and queues a successor.
# There is none after scancel: whoever sent it may have no other way to stop the run.
follow_up() {
    case $(scontrol show job "$SLURM_JOB_ID") in
    *PreemptTime=[0-9]*) echo PREEMPTED >reason ;;
    *Reason=NodeDown*) echo NODE_FAIL >reason ;;
    *Reason=TimeLimit*) echo TIMEOUT >reason ;;
    esac
    if grep -qsv CANCELLED reason; then
        queue_successor
    elif [ -n "$cancelled" ]; then
        echo CANCELLED >reason
    fi
}

queue_successor() {
    if [ -e "$chain/files/continue" ] && [ "$(date +%s)" -lt "$(cat "$chain/expires_at")" ]; then
        submit "$next"
    fi
}

# The job's one task on each node. It stays the command's parent, so that Slurm tracks that.
node() {
    number=$1 rank=0 master=${2#*=}
    shift
    for host; do
        [ "${host%%=*}" != "$SLURMD_NODENAME" ] || break
        rank=$((rank + 1))
    done
    use_node "$number" "$rank" || exit
    . "$chain/settings"
    [ "$number" = 1 ] || nodes=$(for one in $nodes; do printf '%s ' "$one.$number"; done)
    ETRAIN_BATCH_NODES=$nodes ETRAIN_BATCH_RANK=$rank ETRAIN_BATCH_MASTER=$master \
        ETRAIN_BATCH_FILES=$chain/files ETRAIN_BATCH_NOTICE=$chain/$number/notice \
        sh -c "$command" &
    child=$!
    trap 'kill "$child" 2>/dev/null' TERM # newer releases of Slurm signal only the task itself
    while kill -0 "$child" 2>/dev/null; do
        if [ -e end ] || [ "$(date +%s)" -gt $((expires_at + 2)) ]; then
            kill -KILL "$child"
            exit 0
        fi
        sleep 1
    done 2>/dev/null
    : >end
    wait "$child"
}

use_node() {
    cd "$chain/$1/$2" && [ ! -e end ] || return
    forget_slurm
    export ETRAIN_FOLDER="${chain%/jobs/*}" ETRAIN_FIXED_PATHS="${chain%/*}/running"
}

case $action in
batch | node) "$action" "$@" ;;
shell) use_node "$1" "$2" && exec sh -c "$3" ;;
enter) # NUMBER RANK HOST COMMAND: run the command inside the allocation, with the job's GPUs
    forget_slurm
    [ -t 0 ] && [ -t 1 ] && mode=--pty || mode=--unbuffered
    exec srun --jobid="$(cut -d' ' -f1 "$chain/$1/id")" --overlap --nodes=1 --ntasks=1 \
        --nodelist="$3" --mpi=none --quiet --chdir="$chain" "$mode" \
        sh "$chain/job.sh" shell "$chain" "$1" "$2" "$4"
    ;;
launch) # with the chain's folder as a tar archive on stdin
    if [ ! -d "$chain" ]; then
        mkdir -p "${chain%/*}" && new=$(mktemp -d "${chain%/*}/.new.XXXXXX") &&
            tar -xmf - -C "$new" && mv "$new" "$chain" || exit
    fi
    submit 1
    ;;
terminate) # NUMBER: cancel the job, or clean up once Slurm has ended it
    forget_slurm
    ids=$(unfinished "$1") || exit
    # shellcheck disable=SC2086
    [ -z "$ids" ] || { scancel --quiet $ids && ids=$(unfinished "$1"); } || exit
    [ -z "$ids" ] || exit 0
    [ -d "$chain/$1" ] && [ ! -e "$chain/$1/ended" ] || exit 0
    close "$1"
    echo >"$chain/$1/ended"
    nice rm -rf "$chain/$1"/deleted-* </dev/null >/dev/null 2>&1 &
    ;;
list) # PATTERN: the records of matching chains under PATH, and then the queue
    forget_slurm
    # A job's successor is recorded before its own end, and a job's id after its submission.
    if [ -d "$chain" ]; then
        cd "$chain" || exit
        # shellcheck disable=SC2086
        for file in $1/*/ended $1/*/id $1/*/started $1/*/reason $1/expires_at $1/partition \
            $1/nodes; do
            [ -s "$file" ] || continue
            read -r line <"$file" || exit
            printf 'file|%s|%s\n' "$file" "$line"
        done
    fi
    SLURM_TIME_FORMAT=%s squeue --me --all --states=all --noheader --format='job|%i|%T|%e|%r|%Z'
    ;;
describe) # the user, the home folder, the cluster's name and each kind of node
    forget_slurm
    config=$(scontrol show config) || exit
    printf '%s\n' "$(id -un)" "$HOME" "$(echo "$config" | sed -n 's/^ClusterName *= *//p')"
    sinfo --all --exact --noheader --format='%R|%l|%c|%G'
    ;;
esac
