// RUN: pir-opt %s -p canonicalize,dce --split-input-file | FileCheck %s

// An op's own rule applies, and IEEE rules hold: x + 0.0, x * 0.0 and x - x all stay.
// CHECK-LABEL: (%ieee:
// CHECK:      %sum = pir.add %ieee,
// CHECK:      %zero = pir.mul %ieee,
// CHECK-NEXT: %gap = pir.sub %ieee, %ieee
// CHECK-NEXT: pir.return %ieee, %sum, %zero, %gap
pir.program version 1 (%ieee: tensor<4xf32>) {
  %same = pir.mul %ieee, 1.0
  %sum = pir.add %same, 0.0
  %zero = pir.mul %same, 0.0
  %gap = pir.sub %same, %ieee
  pir.return %same, %sum, %zero, %gap
}

// -----

// An outer product is a multiplication, added to the +0 that a sum starts from.
// A depth that only the run knows stays a product.
// CHECK-LABEL: (%column:
// CHECK:      pir.mul %column, %row
// CHECK-NEXT: pir.add
// CHECK-NEXT: pir.matmul %wide, %row
pir.program version 1 (%column: tensor<4x1xf32>, %wide: tensor<4x?xf32>, %row: tensor<1x3xf32>) {
  %outer = pir.matmul %column, %row
  %inner = pir.matmul %wide, %row
  pir.return %outer, %inner
}

// -----

// A type is narrowed, which makes a size constant, which narrows the next type.
// CHECK-LABEL: (%narrow:
// CHECK: %y = pir.exp %narrow : tensor<6xf32>
// CHECK: %z = pir.reshape %y, {{.*}} : tensor<6x1xf32>
pir.program version 1 (%narrow: tensor<6xf32>) {
  %y = pir.exp %narrow : tensor<?xf32>
  %n = pir.dim %y {axis = 0}
  %z = pir.reshape %y, %n, 1
  pir.return %z
}

// -----

// A loop value that keeps its shape gets it in its type. One that grows, even only from the second trip, does not.
// CHECK-LABEL: (%carried:
// CHECK: pir.while %go (%a = %carried : tensor<3xf32>, %b = %carried : tensor<?xf32>, %c = %carried : tensor<?xf32>)
// CHECK-NEXT: %next = pir.tanh %a : tensor<3xf32>
pir.program version 1 (%carried: tensor<3xf32>, %go: tensor<i1>) {
  %r, %s, %t = pir.while %go (%a = %carried : tensor<?xf32>, %b = %carried : tensor<?xf32>, %c = %carried : tensor<?xf32>) {
    %next = pir.tanh %a
    %longer = pir.concat %b, %a
    pir.yield %go, %next, %longer, %b
  }
  pir.return %r, %s, %t
}

// -----

// CHECK-LABEL: (%constant_condition:
// CHECK-NEXT: %taken = pir.neg %constant_condition
// CHECK-NEXT: pir.return %taken
pir.program version 1 (%constant_condition: tensor<4xf32>) {
  %n = pir.dim %constant_condition {axis = 0}
  %long = pir.gt %n, 10
  %r = pir.if %long {
    %skipped = pir.exp %constant_condition
    pir.yield %skipped
  } else {
    %taken = pir.neg %constant_condition
    pir.yield %taken
  }
  pir.return %r
}

// -----

// A loop that never runs goes. An empty array keeps the type that says what stacking it gives.
// CHECK-LABEL: (%never:
// CHECK-NEXT: pir.array_create : array<tensor<4xf32>>
// CHECK-NEXT: %stack = pir.array_stack
// CHECK-NEXT: pir.return %never, %stack
pir.program version 1 (%never: tensor<4xf32>) {
  %none = pir.array_create : array<f32>
  %r, %rows = pir.while false (%x = %never, %items = %none : array<tensor<4xf32>>) {
    %y = pir.exp %x
    %more = pir.array_append %items, %y
    pir.yield true, %y, %more
  }
  %stack = pir.array_stack %rows
  pir.return %r, %stack
}

// -----

// Loop values that never change become captures, also where that shows only once the body is simplified.
// CHECK-LABEL: (%unchanging:
// CHECK-NEXT: %r = pir.while %go (%x = %unchanging : tensor<4xf32>) {
// CHECK-NEXT:   %y = pir.add %x, %w
// CHECK-NEXT:   %z = pir.mul %y, %w
// CHECK-NEXT:   pir.yield %go, %z
// CHECK:      pir.return %r, %w, %w
pir.program version 1 (%unchanging: tensor<4xf32>, %w: tensor<4xf32>, %go: tensor<i1>) {
  %r, %s, %t = pir.while %go (%x = %unchanging, %a = %w, %b = %w) {
    %y = pir.add %x, %a
    %z = pir.mul %y, %b
    %same = pir.mul %b, 1.0
    pir.yield %go, %z, %a, %same
  }
  pir.return %r, %s, %t
}

// -----

// CHECK-LABEL: (%both_yield:
// CHECK:      %other = pir.if %c {
// CHECK-NEXT:   pir.yield %both_yield
// CHECK:      pir.return %y, %other, %0
pir.program version 1 (%both_yield: tensor<4xf32>, %y: tensor<4xf32>, %c: tensor<i1>) {
  %same, %other, %seven = pir.if %c {
    pir.yield %y, %both_yield, 7
  } else {
    pir.yield %y, %y, 7
  }
  pir.return %same, %other, %seven
}

// -----

// A size is read from the first value that has it, so the product is not computed for its shape alone.
// CHECK-LABEL: (%sizes:
// CHECK-NEXT: %rows = pir.dim %sizes {axis = 0}
// CHECK-NEXT: %columns = pir.dim %w {axis = 1}
// CHECK-NEXT: pir.return %rows, %columns
pir.program version 1 (%sizes: tensor<?x8xf32>, %w: tensor<8x?xf32>) {
  %y = pir.matmul %sizes, %w
  %rows = pir.dim %y {axis = 0}
  %columns = pir.dim %y {axis = 1}
  pir.return %rows, %columns
}

// -----

// Either operand may be the one that is stretched, so neither gives the size.
// CHECK-LABEL: (%stretched:
// CHECK: %n = pir.dim %y
pir.program version 1 (%stretched: tensor<?xf32>, %other: tensor<?xf32>) {
  %y = pir.add %stretched, %other
  %n = pir.dim %y {axis = 0}
  pir.return %n
}

// -----

// An op that is proved to fail fails only in a run that reaches it.
// CHECK-LABEL: (%doomed:
// CHECK:      pir.if %c {
// CHECK-NEXT:   pir.check {{.*}}index 7 is out of range for an axis of size 4
pir.program version 1 (%doomed: tensor<4xf32>, %c: tensor<i1>) {
  %i = pir.add 3, 4
  %r = pir.if %c {
    %item = pir.index %doomed, %i
    pir.yield %item
  } else {
    pir.yield 0.0
  }
  pir.return %r
}
