// RUN: pir-opt %s -p widen,dce | FileCheck %s

// The product reads the narrow factor, through the same views. A float64 product has no such kernel.
// CHECK:      [[TURNED:%[a-z0-9]+]] = pir.transpose %w
// CHECK-NEXT: %y = pir.widening_matmul %x, [[TURNED]]
// CHECK:      %z = pir.matmul %d, %double
pir.program version 1 (%x: tensor<4x3xf32>, %d: tensor<4x2xf64>, %w: tensor<2x3xf16>) {
  %single = pir.cast %w {to = f32}
  %turned = pir.transpose %single {perm = [1, 0]}
  %y = pir.matmul %x, %turned
  %double = pir.cast %w {to = f64}
  %z = pir.matmul %d, %double
  pir.return %y, %z
}
