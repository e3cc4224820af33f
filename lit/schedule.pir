// RUN: pir-opt %s -p schedule --split-input-file | FileCheck %s

// Each large value is used up before the next is made.
// CHECK-LABEL: (%wide:
// CHECK-NEXT: %a = pir.exp
// CHECK-NEXT: %sum_a =
// CHECK-NEXT: %b = pir.sin
// CHECK-NEXT: %sum_b =
pir.program version 1 (%wide: tensor<100000xf32>) {
  %a = pir.exp %wide
  %b = pir.sin %wide
  %sum_a = pir.reduce_sum %a {axes = [0]}
  %sum_b = pir.reduce_sum %b {axes = [0]}
  pir.return %sum_a, %sum_b
}

// -----

// The operands of one product are made together, though nothing is freed until it runs.
// CHECK-LABEL: (%pairs:
// CHECK-NEXT: %a = pir.exp
// CHECK-NEXT: %c = pir.cos
// CHECK-NEXT: %ac = pir.matmul
// CHECK-NEXT: %b = pir.sin
pir.program version 1 (%pairs: tensor<2x50000xf32>, %y: tensor<50000x2xf32>) {
  %a = pir.exp %pairs
  %b = pir.sin %pairs
  %c = pir.cos %y
  %d = pir.tanh %y
  %ac = pir.matmul %a, %c
  %bd = pir.matmul %b, %d
  pir.return %ac, %bd
}

// -----

// A read moves before the update, which can then be in place. A read that needs the update cannot.
// CHECK-LABEL: (%update:
// CHECK:      %read = pir.neg %table
// CHECK-NEXT: %updated = pir.set_slice %table
// CHECK:      %later = pir.set_slice %second
// CHECK-NEXT: %both = pir.add %second, %later
pir.program version 1 (%update: tensor<100000xf32>, %row: tensor<f32>, %c: tensor<i1>) {
  %r, %s = pir.while %c (%table = %update, %old = %update) {
    %updated = pir.set_slice %table, %row, 0, 1, 1 {axes = [0]}
    %read = pir.neg %table
    pir.yield %c, %updated, %read
  }
  %t = pir.while %c (%second = %update) {
    %later = pir.set_slice %second, %row, 0, 1, 1 {axes = [0]}
    %both = pir.add %second, %later
    pir.yield %c, %both
  }
  pir.return %r, %s, %t
}

// -----

// An order that cannot be bettered stays.
// CHECK-LABEL: (%stable:
// CHECK-NEXT: %b = pir.sin
// CHECK-NEXT: %a = pir.exp
pir.program version 1 (%stable: tensor<100000xf32>) {
  %b = pir.sin %stable
  %a = pir.exp %stable
  pir.return %a, %b
}
