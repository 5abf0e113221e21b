#!/bin/sh
# Wraps rustc for this crate alone, so that fuzzing needs neither nightly nor a second build of
# the dependencies. A build script has no fuzzer to report to.
case "$*" in
*build_script*) exec "$@" ;;
esac
exec "$@" -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=4 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters \
    -C llvm-args=-sanitizer-coverage-pc-table -C llvm-args=-sanitizer-coverage-trace-compares
