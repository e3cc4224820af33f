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
