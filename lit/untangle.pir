// RUN: pir-opt %s -p untangle | FileCheck %s

// The inner loop runs on all trips or on none, so it need not start from what the last trip left.
// CHECK: pir.while {{.*}} = %first
// CHECK: pir.while %runs ({{.*}} = %first
pir.program version 1 (%x: tensor<100xi64>, %runs: tensor<i1>, %first: tensor<i64>) {
  %end, %final, %y = pir.while true (%k = 0, %last = %first, %out = %x) {
    %i = pir.lane %k
    %left, %found = pir.while %runs (%n = %i, %old = %last) {
      %half = pir.floor_div %n, 2
      %again = pir.gt %half, 0
      pir.yield %again, %half, %n
    }
    %written = pir.scatter %out, %found, %i
    %next = pir.add %k, 1
    %more = pir.lt %next, 100
    pir.yield %more, %next, %found, %written
  }
  pir.return %y, %final
}
