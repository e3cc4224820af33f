// RUN: pir-opt %s -p gather-rows,fuse-on-device,place --split-input-file | FileCheck %s
// RUN: pir-opt %s -p place,unfuse --split-input-file | FileCheck %s --check-prefix UNDONE

// UNDONE:     pir.program
// UNDONE-NOT: pir.to_host

// A condition on the GPU's data costs one transfer. Arithmetic on the host's scalars costs none, and is not fused.
// CHECK-LABEL: pir.program
// CHECK:       %[[NORM:.*]] = pir.fused
// CHECK:       %[[COPY:.*]] = pir.to_host %[[NORM]]
// CHECK-NEXT:  %large = pir.gt %[[COPY]], %limit
// CHECK-NOT:   pir.fused
// CHECK:       pir.add
// CHECK-NOT:   pir.to_host
pir.program version 1 (%x: tensor<100xf32>, %limit: tensor<f32>, %i: tensor<i64>) {
  %square = pir.mul %x, %x
  %norm = pir.reduce_sum %square {axes = [0]}
  %large = pir.gt %norm, %limit
  %r = pir.if %large {
    %twice = pir.mul %i, %i
    %next = pir.add %twice, %i
    pir.yield %next
  } else {
    pir.yield %i
  }
  pir.return %r
}

// -----

// A row at a position that the GPU computed is gathered there. One at the host's position stays a view.
// CHECK-LABEL: pir.program
// CHECK:       %best_row = pir.gather %table, %best
// CHECK-NEXT:  %row = pir.index %table, %i
pir.program version 1 (%table: tensor<100x8xf32>, %scores: tensor<100xf32>, %i: tensor<i64>) {
  %best = pir.argmax %scores {axis = 0}
  %best_row = pir.index %table, %best
  %row = pir.index %table, %i
  pir.return %best_row, %row
}
