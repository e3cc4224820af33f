// RUN: pir-opt %s -p chosen-matrices | FileCheck %s

// Large matrices are read where they lie, and small ones are still gathered.
// CHECK-NOT:  pir.gather %large
// CHECK:      pir.while
// CHECK:      [[MATRIX:%[a-z0-9]+]] = pir.index %large,
// CHECK-NEXT: pir.matmul %{{[a-z0-9]+}}, [[MATRIX]]
// CHECK:      %few = pir.gather %small, %ids
pir.program version 1 (%x: tensor<3x1x64xf32>, %ids: tensor<3xi64>, %large: tensor<8x64x64xf32>, %small: tensor<8x64x2xf32>) {
  %many = pir.gather %large, %ids
  %y = pir.matmul %x, %many
  %few = pir.gather %small, %ids
  %z = pir.matmul %x, %few
  pir.return %y, %z
}
