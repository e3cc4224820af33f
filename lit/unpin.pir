// RUN: pir-opt %s -p unpin --split-input-file | FileCheck %s

// The row outlives its base across an allocation. Half of the base is no small view, and an input is never freed.
// CHECK-LABEL: (%outlives:
// CHECK:      [[ROW:%[a-z_0-9]+]] = pir.index %base
// CHECK-NEXT: pir.copy [[ROW]]
// CHECK-NOT:  pir.copy
// CHECK:      pir.return
pir.program version 1 (%outlives: tensor<100x100xf32>) {
  %base = pir.exp %outlives
  %row = pir.index %base, 0
  %second = pir.cos %outlives
  %half = pir.slice %second, 0, 50, 1 {axes = [0]}
  %borrowed = pir.index %outlives, 0
  %other = pir.sin %outlives
  %y = pir.add %other, %row
  %z = pir.add %half, %borrowed
  pir.return %y, %z
}

// -----

// The row dies before anything else is allocated.
// CHECK-LABEL: (%brief:
// CHECK-NOT:  pir.copy
// CHECK:      pir.return
pir.program version 1 (%brief: tensor<100x1000xf32>) {
  %base = pir.exp %brief
  %row = pir.index %base, 0
  %y = pir.neg %row
  %other = pir.sin %brief
  pir.return %y, %other
}

// -----

// The copy is made before the broadcast, and with dynamic sizes the run decides.
// CHECK-LABEL: (%dynamic:
// CHECK:      pir.index %base
// CHECK-NEXT: [[ROW:%[a-z_0-9]+]] = pir.unpin
// CHECK:      pir.broadcast [[ROW]]
pir.program version 1 (%dynamic: tensor<?x100xf32>) {
  %base = pir.exp %dynamic
  %row = pir.index %base, 0
  %rows = pir.broadcast %row, 500, 100
  %other = pir.sin %dynamic
  pir.return %rows, %other
}

// -----

// A row that is written into its own table is copied, so that the table need not be.
// CHECK-LABEL: (%update:
// CHECK:      pir.index %table
// CHECK-NEXT: [[ROW:%[a-z_0-9]+]] = pir.copy
// CHECK:      pir.set_slice %table, [[ROW]]
pir.program version 1 (%update: tensor<100x100xf32>) {
  %table = pir.exp %update
  %row = pir.index %table, 0
  %y = pir.set_slice %table, %row, 1, 2, 1 {axes = [0]}
  pir.return %y
}

// -----

// A view that goes into an array, or out of its region, may live for any time.
// CHECK-LABEL: (%escapes:
// CHECK:      [[FIRST:%[a-z_0-9]+]] = pir.copy
// CHECK:      [[LAST:%[a-z_0-9]+]] = pir.copy
// CHECK-NEXT: pir.array_append %a, [[FIRST]]
// CHECK-NEXT: pir.yield %c, %b, [[LAST]]
pir.program version 1 (%escapes: tensor<100xf32>, %w: tensor<100x100xf32>, %c: tensor<i1>) {
  %none = pir.array_create : array<tensor<100xf32>>
  %r, %s = pir.while %c (%a = %none, %x = %escapes) {
    %base = pir.mul %w, %x
    %first = pir.index %base, 0
    %last = pir.index %base, -1
    %b = pir.array_append %a, %first
    pir.yield %c, %b, %last
  }
  pir.return %r, %s
}
