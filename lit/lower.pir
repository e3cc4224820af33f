// RUN: pir-opt %s --lower --split-input-file | FileCheck %s --match-full-lines

// A value is released by its last use, an unused result at once, and an unused input on entry.
// CHECK-LABEL: plan (%straight, %unused) {
// CHECK-NEXT:   release(%unused)
// CHECK-NEXT:   %a = exp %straight reuse(%straight) release(%straight)
// CHECK-NEXT:   %dead = sin %a release(%dead)
// CHECK-NEXT:   %view = transpose %a
// CHECK-NEXT:   %b = matmul %a, %view release(%a, %view)
// CHECK-NEXT:   yield (%b) -> (%out0) release(%b)
pir.program version 1 (%straight: tensor<4x4xf32>, %unused: tensor<f32>) {
  %a = pir.exp %straight
  %dead = pir.sin %a
  %view = pir.transpose %a {perm = [1, 0]}
  %b = pir.matmul %a, %view
  pir.return %b
}

// -----

// Each branch releases on entry the condition, and what only the other branch needs. Yield releases its inputs.
// CHECK-LABEL: plan (%one, %other, %c) {
// CHECK-NEXT:   %r, %ignored = if %c {
// CHECK-NEXT:     release(%c, %other)
// CHECK-NEXT:     yield (%one, %one) -> (%r, %ignored) release(%one)
// CHECK-NEXT:   } else {
// CHECK-NEXT:     release(%c, %one)
// CHECK-NEXT:     %y = neg %other
// CHECK-NEXT:     yield (%y, %other) -> (%r, %ignored) release(%y, %other)
// CHECK-NEXT:   } release(%ignored)
pir.program version 1 (%one: tensor<4xf32>, %other: tensor<4xf32>, %c: tensor<i1>) {
  %r, %ignored = pir.if %c {
    pir.yield %one, %one
  } else {
    %y = pir.neg %other
    pir.yield %y, %other
  }
  pir.return %r
}

// -----

// Initial values move into the loop. A capture is released when the loop ends, and never overwritten inside.
// CHECK-LABEL: plan (%first, %second, %captured, %c) {
// CHECK-NEXT:   %r, %s = while (%c, %first, %second) -> (%again, %a, %b) release(%first, %second) {
// CHECK-NEXT:     %sum = add %captured, %a reuse(%a) release(%a)
// CHECK-NEXT:     yield (%c, %b, %sum) -> (%again, %a, %b) release(%b, %sum)
// CHECK-NEXT:   } release(%c, %captured, %s)
pir.program version 1 (%first: tensor<4xf32>, %second: tensor<4xf32>, %captured: tensor<4xf32>, %c: tensor<i1>) {
  %r, %s = pir.while %c (%a = %first, %b = %second) {
    %sum = pir.add %captured, %a
    pir.yield %c, %b, %sum
  }
  pir.return %r
}

// -----

// A branch inside a loop takes over a loop value, but only borrows what the loop has captured.
// CHECK-LABEL: plan (%cache, %row, %c) {
// CHECK-NEXT:   %r = while (%c, %cache) -> (%again, %a) release(%cache) {
// CHECK-NEXT:     %b = if %c {
// CHECK-NEXT:       %longer = concat %a, %row grow release(%a)
// CHECK-NEXT:       yield (%longer) -> (%b) release(%longer)
// CHECK-NEXT:     } else {
// CHECK-NEXT:       release(%a)
// CHECK-NEXT:       yield (%row) -> (%b)
// CHECK-NEXT:     }
// CHECK-NEXT:     yield (%c, %b) -> (%again, %a) release(%b)
// CHECK-NEXT:   } release(%c, %row)
pir.program version 1 (%cache: tensor<?xf32>, %row: tensor<1xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %cache) {
    %b = pir.if %c {
      %longer = pir.concat %a, %row
      pir.yield %longer
    } else {
      pir.yield %row
    }
    pir.yield %c, %b
  }
  pir.return %r
}

// -----

// An operand of another shape or dtype is no candidate for the result.
// CHECK-LABEL: plan (%small, %large) {
// CHECK-NEXT:   %sum = add %small, %large reuse(%large) release(%small, %large)
// CHECK-NEXT:   %wide = cast %sum release(%sum)
pir.program version 1 (%small: tensor<1xf32>, %large: tensor<4xf32>) {
  %sum = pir.add %small, %large
  %wide = pir.cast %sum {to = f64}
  pir.return %wide
}
