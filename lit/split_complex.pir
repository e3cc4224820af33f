// RUN: pir-opt %s -p split-complex --split-input-file | FileCheck %s

// Only the edges stay complex.
// CHECK-LABEL: (%z:
// CHECK: %[[PAIRS:.*]] = pir.to_pairs %z : tensor<4x2xf32>
// CHECK-DAG: %[[RE:.*]] = pir.index %[[PAIRS]], {{.*}} : tensor<4xf32>
// CHECK: %[[IM:.*]] = pir.index %[[PAIRS]], {{.*}} : tensor<4xf32>
// CHECK: pir.neg %[[IM]] : tensor<4xf32>
// CHECK: %[[OUT:.*]] = pir.from_pairs {{.*}} : tensor<4xc64>
// CHECK: pir.return %[[OUT]]
pir.program version 1 (%z: tensor<4xc64>) {
  %w = pir.conj %z
  pir.return %w
}

// -----

// A view of pairs stays one tensor.
// CHECK-LABEL: (%m:
// CHECK-NOT: pir.index
// CHECK: pir.transpose {{.*}} {perm = [1, 0, 2]} : tensor<3x2x2xf64>
// CHECK-NOT: pir.concat
// CHECK: pir.return
pir.program version 1 (%m: tensor<2x3xc128>) {
  %t = pir.transpose %m {perm = [1, 0]}
  pir.return %t
}
