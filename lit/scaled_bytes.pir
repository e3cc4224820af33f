// RUN: pir-opt %s -p scaled-bytes,dce | FileCheck %s

// A scale for each column follows the product. One for each element has to stay before it.
// CHECK:      [[SUMS:%[a-z0-9]+]] = pir.matmul %x,
// CHECK:      %y = pir.mul [[SUMS]],
// CHECK:      %each = pir.mul %wide, %table
// CHECK-NEXT: %z = pir.matmul %x, %each
pir.program version 1 (%x: tensor<4x3xf32>, %codes: tensor<3x2xi8>, %scales: tensor<2xf32>, %table: tensor<3x2xf32>) {
  %wide = pir.cast %codes {to = f32}
  %w = pir.mul %wide, %scales
  %y = pir.matmul %x, %w
  %each = pir.mul %wide, %table
  %z = pir.matmul %x, %each
  pir.return %y, %z
}
