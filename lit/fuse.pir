// RUN: pir-opt %s -p fuse,dce --split-input-file | FileCheck %s

// A chain is one kernel, with its scalar constants inside, and one result for each value that is used outside.
// CHECK-LABEL: (%chain:
// CHECK-NEXT: %a, %c = pir.fused
// CHECK-NEXT:   pir.constant 2.0
// CHECK-NEXT:   pir.exp
// CHECK-NEXT:   pir.mul
// CHECK-NEXT:   pir.add
// CHECK-NEXT:   pir.yield
// CHECK-NEXT: }
// CHECK-NEXT: pir.return %a, %c
pir.program version 1 (%chain: tensor<?x8xf32>, %bias: tensor<8xf32>) {
  %a = pir.exp %chain
  %b = pir.mul %a, 2.0
  %c = pir.add %b, %bias
  pir.return %a, %c
}

// -----

// Reductions along one set of axes join the work before and after them.
// CHECK-LABEL: (%rows:
// CHECK-NEXT: %y = pir.fused
// CHECK-NEXT:   pir.exp
// CHECK-NEXT:   pir.reduce_sum
// CHECK-NEXT:   pir.div
// CHECK-NEXT:   pir.yield
pir.program version 1 (%rows: tensor<4x8xf32>) {
  %e = pir.exp %rows
  %sum = pir.reduce_sum %e {axes = [1], keepdims = true}
  %y = pir.div %e, %sum
  pir.return %y
}

// -----

// CHECK-LABEL: (%epilogue:
// CHECK-NEXT: %y = pir.fused
// CHECK-NEXT:   pir.matmul
// CHECK-NEXT:   pir.add
// CHECK-NEXT:   pir.relu
pir.program version 1 (%epilogue: tensor<4x8xf32>, %w: tensor<8x8xf32>, %bias: tensor<8xf32>) {
  %product = pir.matmul %epilogue, %w
  %sum = pir.add %product, %bias
  %y = pir.relu %sum
  pir.return %y
}

// -----

// The sum needs the running sum, which needs %a: one kernel for both would have to run before and after it.
// CHECK-LABEL: (%cycle:
// CHECK-NEXT: %a = pir.exp
// CHECK-NEXT: %running = pir.cumsum
// CHECK-NEXT: %y = pir.add
pir.program version 1 (%cycle: tensor<8xf32>) {
  %a = pir.exp %cycle
  %running = pir.cumsum %a {axis = 0}
  %y = pir.add %a, %running
  pir.return %y
}

// -----

// A kernel never crosses the edge of a region.
// CHECK-LABEL: (%regions:
// CHECK-NEXT: %outer = pir.exp
// CHECK-NEXT: pir.while
// CHECK-NEXT:   %y = pir.fused
pir.program version 1 (%regions: tensor<8xf32>, %c: tensor<i1>) {
  %outer = pir.exp %regions
  %r = pir.while %c (%x = %regions) {
    %sum = pir.add %x, %outer
    %y = pir.tanh %sum
    pir.yield %c, %y
  }
  pir.return %r
}

// -----

// The first sum frees two large values, though an earlier op read one of them. It must not wait for the last sum.
// CHECK-LABEL: (%residual:
// CHECK:      %sum = pir.add
// CHECK-NEXT: %c = pir.cumsum
// CHECK-NEXT: %y = pir.add
pir.program version 1 (%residual: tensor<65536xf32>) {
  %a = pir.cumsum %residual {axis = 0}
  %b = pir.cumsum %a {axis = 0}
  %sum = pir.add %a, %b
  %c = pir.cumsum %residual {axis = 0}
  %y = pir.add %sum, %c
  pir.return %y
}

// -----

// A residual waits as bytes, and is decoded in the kernel of the product that it is added to.
// CHECK-LABEL: (%bytes:
// CHECK:      %q = pir.fused
// CHECK:        pir.yield
// CHECK-NEXT: } : tensor<64x64xui8>
// CHECK-NEXT: %y = pir.fused
// CHECK-NEXT:   pir.cast
// CHECK-NEXT:   pir.integer_matmul
pir.program version 1 (%bytes: tensor<64x64xui8>, %w: tensor<64x64xi8>) {
  %first = pir.integer_matmul %bytes, %w
  %q = pir.cast %first {to = ui8}
  %residual = pir.cast %q {to = i32}
  %second = pir.integer_matmul %q, %w
  %y = pir.add %second, %residual
  pir.return %y
}

// -----

// A product's kernel takes in no operand that is as large as what it is made from.
// CHECK-LABEL: (%floats:
// CHECK-NEXT: %residual = pir.exp
// CHECK-NEXT: %y = pir.fused
pir.program version 1 (%floats: tensor<64x64xf32>) {
  %residual = pir.exp %floats
  %product = pir.matmul %floats, %floats
  %y = pir.add %product, %residual
  pir.return %y
}

// -----

// Two windows that shrink a dynamic axis alike are known to give one size, so their sum joins the convolution.
// CHECK-LABEL: (%image:
// CHECK-NEXT: %sums = pir.sum_pool
// CHECK-NEXT: %y = pir.fused
pir.program version 1 (%image: tensor<1x4x?xf32>, %filters: tensor<4x4x3xf32>) {
  %sums = pir.sum_pool %image {kernel = [1], strides = [2]}
  %features = pir.conv %image, %filters {strides = [2], pads = [1, 1]}
  %y = pir.add %features, %sums
  pir.return %y
}
