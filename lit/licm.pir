// RUN: pir-opt %s -p licm --split-input-file | FileCheck %s

// Work leaves as many loops as it can.
// CHECK-LABEL: (%nested:
// CHECK-NEXT: %far = pir.exp %nested
// CHECK-NEXT: pir.while
// CHECK-NEXT:   %near = pir.add %far, %a
// CHECK-NEXT:   pir.while
// CHECK-NEXT:     %stays = pir.mul %near, %b
pir.program version 1 (%nested: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %nested) {
    %s = pir.while %c (%b = %a) {
      %far = pir.exp %nested
      %near = pir.add %far, %a
      %stays = pir.mul %near, %b
      pir.yield %c, %stays
    }
    pir.yield %c, %s
  }
  pir.return %r
}

// -----

// What can fail stays in a loop that may run zero times, and leaves one that is sure to run.
// CHECK-LABEL: (%failing:
// CHECK-NEXT: pir.while %c
// CHECK-NEXT:   %item = pir.index
// CHECK-NEXT:   %quotient = pir.div
// CHECK:      %sure = pir.div
// CHECK-NEXT: pir.while
pir.program version 1 (%failing: tensor<4xi64>, %i: tensor<i64>, %c: tensor<i1>) {
  %r, %s = pir.while %c (%a = %i, %b = %i) {
    %item = pir.index %failing, %i
    %quotient = pir.div %i, %i
    pir.yield %c, %item, %quotient
  }
  %t = pir.while true (%a = %i) {
    %sure = pir.div %i, %i
    pir.yield %c, %sure
  }
  pir.return %r, %s, %t
}

// -----

// A large, cheap value is not held for the whole loop, though its sum is worked out once. A product is held.
// CHECK-LABEL: (%large:
// CHECK-NEXT: [[ONCE:%[a-z_0-9]+]] = pir.exp %large
// CHECK-NEXT: %sum = pir.reduce_sum [[ONCE]]
// CHECK-NEXT: %product = pir.matmul %large, %large
// CHECK-NEXT: pir.while
// CHECK-NEXT:   [[EACH:%[a-z_0-9]+]] = pir.exp %large
// CHECK-NEXT:   %a = pir.add %x, [[EACH]]
pir.program version 1 (%large: tensor<100x100xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%x = %large) {
    %cheap = pir.exp %large
    %sum = pir.reduce_sum %cheap {axes = [0, 1]}
    %product = pir.matmul %large, %large
    %a = pir.add %x, %cheap
    %b = pir.div %a, %sum
    %y = pir.mul %b, %product
    pir.yield %c, %y
  }
  pir.return %r
}

// -----

// A large value may take the place of one that the loop holds only for it.
// CHECK-LABEL: (%instead:
// CHECK:      %cheap = pir.exp %held
// CHECK-NEXT: pir.while
pir.program version 1 (%instead: tensor<100x100xf32>, %c: tensor<i1>) {
  %held = pir.sin %instead
  %r = pir.while %c (%x = %instead) {
    %cheap = pir.exp %held
    %y = pir.add %x, %cheap
    pir.yield %c, %y
  }
  pir.return %r
}
