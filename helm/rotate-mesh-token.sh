#!/usr/bin/env bash
# Replaces a release's mesh token while it serves. If it is interrupted, run it again.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 RELEASE SECRET [flags for kubectl, such as --namespace llm]" >&2
  exit 2
fi
release=$1 secret=$2
shift 2
flags=("$@")
file=/secrets/mesh/mesh-token
services="app.kubernetes.io/name=kvbaton,app.kubernetes.io/instance=$release"
services+=",app.kubernetes.io/component in (tokenizer,scheduler,kvstore,scaler,prefill,decode,unified,pair)"

k() { kubectl ${flags[@]+"${flags[@]}"} "$@"; }
fail() { echo "$1" >&2 && exit 1; }

# A line for each running pod: its name, and the Secret that it reads its tokens from.
pods() {
  k get pods --selector "$services" --field-selector status.phase=Running --output \
    'jsonpath={range .items[*]}{.metadata.name} {.spec.volumes[?(@.name=="mesh")].secret.secretName}{"\n"}{end}'
}

# Writes the tokens, and waits until every pod has them. No token is ever an argument of a program.
publish() {
  local tokens deadline=$((SECONDS + 300)) listed behind pod
  tokens=$(printf '%s\n' "$@")
  printf '{"data": {"mesh-token": "%s"}}' "$(printf %s "$tokens" | base64 | tr -d '\n')" |
    k patch secret "$secret" --type merge --patch-file /dev/stdin >/dev/null
  while true; do
    behind='' listed=$(pods | cut -d ' ' -f 1)
    for pod in $listed; do
      [ "$(k exec "$pod" -- cat $file 2>/dev/null)" = "$tokens" ] || behind+=" $pod"
    done
    [ -n "$behind" ] || break
    [ $SECONDS -lt $deadline ] || fail "cannot read the new tokens in:$behind"
    # A change to a pod makes the kubelet update its volumes now, and not within a minute.
    # shellcheck disable=SC2086
    k annotate pods $behind --overwrite "kvbaton/tokens-changed=$(date +%s)" >/dev/null || true
    sleep 1
  done
  sleep 2 # a service reads the file again within a second
}

listed=$(pods)
[ -n "$listed" ] || fail "the release $release has no running pod here"
while read -r pod source; do
  [ -n "$source" ] || fail "$pod is of an older chart, and takes one token only; finish the upgrade first"
  [ "$source" = "$secret" ] || fail "$pod reads the Secret $source, not $secret"
done <<<"$listed"

old=$(k get secret "$secret" --output 'jsonpath={.data.mesh-token}' | base64 --decode)
new=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')
publish "$old" "$new"
echo "every service accepts the new token"
publish "$new" "$old"
echo "every service shows it"
publish "$new"
echo "the old token is refused"
