// RUN: pir-opt %s -p scaled-bytes,dce | FileCheck %s

// A scale for each column follows the product. One for each element has to stay before it, and so do
// bytes on the left that are no weight.
// CHECK:      [[SUMS:%[a-z0-9]+]] = pir.matmul %x,
// CHECK:      %y = pir.mul [[SUMS]],
// CHECK:      %each = pir.mul %wide, %table
// CHECK-NEXT: %z = pir.matmul %x, %each
// CHECK:      %left = pir.matmul %w,
pir.program version 1 (%x: tensor<4x3xf32>, %codes: tensor<3x2xi8>, %scales: tensor<2xf32>, %table: tensor<3x2xf32>) {
  %wide = pir.cast %codes {to = f32}
  %w = pir.mul %wide, %scales
  %y = pir.matmul %x, %w
  %each = pir.mul %wide, %table
  %z = pir.matmul %x, %each
  %turned = pir.transpose %table {perm = [1, 0]}
  %left = pir.matmul %w, %turned
  pir.return %y, %z, %left
}
