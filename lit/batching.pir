// RUN: pir-opt %s --split-input-file -p 'lower-maps{rewrites=true},canonicalize,dce' | FileCheck %s

// The lanes' vectors are the rows of one product.
// CHECK: pir.matmul {{.*}} : tensor<8x256xf32>
// CHECK-NOT: pir.while
// CHECK: pir.return
pir.program version 1 (%xs: tensor<8x1x256xf32>, %w: tensor<256x256xf32>) {
  %count = pir.constant 8 : tensor<i64>
  %ys = pir.map (%i = %count, %all = %xs, %matrix = %w) {
    %x = pir.index %all, %i
    %y = pir.matmul %x, %matrix
    pir.yield %y
  }
  pir.return %ys
}

// -----

// Lanes that share nothing gain nothing, and stay a loop.
// CHECK: pir.while
// CHECK: pir.matmul {{.*}} : tensor<64x64xf32>
pir.program version 1 (%xs: tensor<8x64x64xf32>) {
  %count = pir.constant 8 : tensor<i64>
  %ys = pir.map (%i = %count, %all = %xs) {
    %x = pir.index %all, %i
    %y = pir.matmul %x, %x
    pir.yield %y
  }
  pir.return %ys
}
