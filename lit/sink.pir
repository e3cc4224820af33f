// RUN: pir-opt %s -p sink --split-input-file | FileCheck %s

// Each chain goes to its branch, to any depth. What both branches use stays.
// CHECK-LABEL: (%branches:
// CHECK-NEXT: %shared = pir.abs
// CHECK-NEXT: pir.if %c {
// CHECK-NEXT:   %a = pir.exp
// CHECK-NEXT:   %b = pir.add %a, %shared
// CHECK-NEXT:   pir.yield %b
// CHECK-NEXT: } else {
// CHECK-NEXT:   pir.if %d {
// CHECK-NEXT:     %deep = pir.sin
pir.program version 1 (%branches: tensor<100000xf32>, %c: tensor<i1>, %d: tensor<i1>) {
  %shared = pir.abs %branches
  %a = pir.exp %branches
  %deep = pir.sin %branches
  %b = pir.add %a, %shared
  %r = pir.if %c {
    pir.yield %b
  } else {
    %s = pir.if %d {
      pir.yield %deep
    } else {
      pir.yield %shared
    }
    pir.yield %s
  }
  pir.return %r
}

// -----

// Nothing sinks into a loop, where it would run on every trip.
// CHECK-LABEL: (%loop:
// CHECK-NEXT: %a = pir.exp
// CHECK-NEXT: pir.while
pir.program version 1 (%loop: tensor<4xf32>, %c: tensor<i1>) {
  %a = pir.exp %loop
  %r = pir.while %c (%x = %loop) {
    %s = pir.if %c {
      pir.yield %a
    } else {
      pir.yield %x
    }
    pir.yield %c, %s
  }
  pir.return %r
}

// -----

// Sinking the sum would hold %big while %other is made.
// CHECK-LABEL: (%heavier:
// CHECK:      %sum = pir.reduce_sum %big
// CHECK-NEXT: %other = pir.sin
pir.program version 1 (%heavier: tensor<100000xf32>, %c: tensor<i1>) {
  %big = pir.exp %heavier
  %most = pir.reduce_max %big {axes = [0]}
  %sum = pir.reduce_sum %big {axes = [0]}
  %other = pir.sin %heavier
  %r = pir.if %c {
    pir.yield %sum
  } else {
    pir.yield %most
  }
  pir.return %r, %most, %other
}
