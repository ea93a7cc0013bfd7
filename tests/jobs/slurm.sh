#!/bin/sh
# Starts a one-node Slurm, and runs its arguments beside it. It expects namespaces of its own, in
# which there is only loopback, so the daemons need no authentication and end when this does.
set -eu
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo sees no IPv4
hostname localhost
mount -t tmpfs none /sys/fs/cgroup # slurmd is to leave the real ones alone
mkdir -p slurm
export SLURM_CONF="$PWD/slurm/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/slurm
SlurmdSpoolDir=$PWD/slurm
SlurmctldPidFile=$PWD/slurm/controller.pid
SlurmdPidFile=$PWD/slurm/node.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >slurm/cgroup.conf # which, unused, needs nothing mounted
slurmctld -D >slurm/controller.log 2>&1 &
slurmd -D >slurm/node.log 2>&1 &
until sinfo -h -o %t 2>/dev/null | grep -qx idle; do sleep 0.2; done
"$@"
