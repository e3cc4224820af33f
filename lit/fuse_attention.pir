// RUN: pir-opt %s -p fuse-attention --split-input-file | FileCheck %s

// CHECK-LABEL: (%alone:
// CHECK-NOT: pir.matmul
// CHECK: pir.attention %alone, %{{.*}}, %v, %{{.*}}, %mask {guard = "none"}
// CHECK-NEXT: pir.return
pir.program version 1 (%alone: tensor<2x3x5x8xf32>, %k: tensor<2x3x7x8xf32>, %v: tensor<2x3x7x8xf32>, %mask: tensor<5x7xf32>) {
  %scale = pir.constant 0.5 : tensor<f32>
  %turned = pir.transpose %k {perm = [0, 1, 3, 2]}
  %products = pir.matmul %alone, %turned
  %scaled = pir.mul %products, %scale
  %scores = pir.add %scaled, %mask
  %weights = pir.softmax %scores {axes = [3]}
  %out = pir.matmul %weights, %v
  pir.return %out
}

// -----

// The weights are an output too, so they have to be stored.
// CHECK-LABEL: (%shown:
// CHECK-NOT: pir.attention
// CHECK: pir.softmax
pir.program version 1 (%shown: tensor<2x3x5x8xf32>, %k: tensor<2x3x7x8xf32>) {
  %turned = pir.transpose %k {perm = [0, 1, 3, 2]}
  %scores = pir.matmul %shown, %turned
  %weights = pir.softmax %scores {axes = [3]}
  %out = pir.matmul %weights, %k
  pir.return %out, %weights
}
