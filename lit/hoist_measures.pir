// RUN: pir-opt %s -p hoist-measures --lower --split-input-file | FileCheck %s

// The buffer dies at its last use of data, though its size is asked for later, in a loop.
// CHECK-LABEL: plan (%tensor,
// CHECK-NEXT: %big = exp
// CHECK-NEXT: %n = dim %big
// CHECK-NEXT: %sizes = shape %big
// CHECK-NEXT: %sum = reduce_sum %big release(%big)
pir.program version 1 (%tensor: tensor<?xf32>, %c: tensor<i1>) {
  %big = pir.exp %tensor
  %sum = pir.reduce_sum %big {axes = [0]}
  %r = pir.while %c (%i = 0) {
    %n = pir.dim %big {axis = 0}
    pir.yield %c, %n
  }
  %sizes = pir.shape %big
  pir.return %sum, %r, %sizes
}

// -----

// The length of a loop value is read on entry, so the append is the array's last use.
// CHECK-LABEL: plan (%items,
// CHECK-NEXT: while
// CHECK:      %n = array_length %a
// CHECK-NEXT: %b = array_append %a, %x release(%a)
pir.program version 1 (%items: array<tensor<4xf32>>, %x: tensor<4xf32>, %c: tensor<i1>) {
  %r, %s = pir.while %c (%a = %items, %i = 0) {
    %b = pir.array_append %a, %x
    %n = pir.array_length %a
    pir.yield %c, %b, %n
  }
  pir.return %r, %s
}
