// RUN: pir-opt %s -p lower-maps,dce | FileCheck %s

// In its plainest form, a map is a loop that fills its result.
// CHECK-NOT: pir.map
// CHECK: pir.while
// CHECK: pir.index %xs
// CHECK: pir.scatter
pir.program version 1 (%xs: tensor<?x3xf64>) {
  %count = pir.dim %xs {axis = 0}
  %sums = pir.map (%i = %count, %all = %xs) {
    %row = pir.index %all, %i
    %sum = pir.reduce_sum %row {axes = [0]}
    pir.yield %sum
  }
  pir.return %sums
}
