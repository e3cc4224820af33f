// RUN: pir-opt %s -p canonicalize,cse,dce,licm,sink,fuse,schedule --split-input-file | FileCheck %s

// A loop that only sends stays, and so do twins. The loop value and the branch that nothing needs go.
// CHECK-LABEL: (%kept:
// CHECK:      pir.while %kept () {
// CHECK-NEXT:   pir.if %c {
// CHECK-NEXT:     pir.send %x
// CHECK-NEXT:     pir.send %x
// CHECK-NOT:    pir.if
// CHECK:      pir.return
pir.program version 1 (%kept: tensor<i1>, %c: tensor<i1>, %x: tensor<4xf32>) {
  %unused = pir.while %kept (%v = %x) {
    pir.if %c {
      pir.send %x
      pir.send %x
      pir.yield
    } else {
      pir.yield
    }
    %w = pir.if %c {
      pir.yield %v
    } else {
      pir.yield %x
    }
    pir.yield %kept, %w
  }
  pir.return
}

// -----

// What can fail leaves the loop only if no item comes before it.
// CHECK-LABEL: (%hoisted:
// CHECK:      %early = pir.index
// CHECK-NEXT: pir.while
// CHECK-NEXT:   pir.send %early
// CHECK-NEXT:   %late = pir.index
pir.program version 1 (%hoisted: tensor<?xf32>, %i: tensor<i64>, %j: tensor<i64>, %c: tensor<i1>) {
  pir.while true () {
    %early = pir.index %hoisted, %i {axis = 0}
    pir.send %early
    %late = pir.index %hoisted, %j {axis = 0}
    pir.send %late
    pir.yield %c
  }
  pir.return
}

// -----

// No kernel reaches across an item, and a branch that sends does not sink.
// CHECK-LABEL: (%apart:
// CHECK-NEXT: %a = pir.exp
// CHECK-NEXT: %b = pir.if %c {
// CHECK-NEXT:   pir.send %a
// CHECK:      pir.fused
// CHECK-NEXT:   pir.sin
// CHECK-NEXT:   pir.cos
pir.program version 1 (%apart: tensor<100000xf32>, %c: tensor<i1>, %d: tensor<i1>) {
  %a = pir.exp %apart
  %b = pir.if %c {
    pir.send %a
    pir.yield %a
  } else {
    pir.yield %apart
  }
  %s = pir.sin %a
  %t = pir.cos %s
  %r = pir.if %d {
    pir.yield %b
  } else {
    pir.yield %apart
  }
  pir.return %t, %r
}

// -----

// An assigned value is needed, though no output is made from it.
// CHECK-LABEL: (%assigned:
// CHECK:      %sum = pir.add %w, %assigned
// CHECK-NEXT: pir.assign %w, %sum
pir.program version 1 (%assigned: tensor<f32>) {
  %w = pir.weight 1 {key = "w", trainable = true} : tensor<f32>
  %sum = pir.add %w, %assigned
  pir.assign %w, %sum
  pir.return
}
