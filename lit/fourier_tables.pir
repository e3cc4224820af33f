// RUN: pir-opt %s -p fourier-tables | FileCheck %s

// Only the transform in the loop keeps its tables.
// CHECK: pir.dft %x, %n
// CHECK: pir.while
// CHECK: %[[TABLES:.*]] = pir.if
// CHECK: pir.dft_tables
// CHECK: pir.dft_by_tables %z, %[[TABLES]], %n
// CHECK: pir.yield {{.*}}%[[TABLES]]
pir.program version 1 (%x: tensor<?x2xf64>, %n: tensor<i64>, %go: tensor<i1>) {
  %first = pir.dft %x, %n
  %last = pir.while %go (%z = %first) {
    %next = pir.dft %z, %n
    %total = pir.reduce_sum %next {axes = [0, 1]}
    %again = pir.lt %total, 100.0
    pir.yield %again, %next
  }
  pir.return %last
}
