// RUN: pir-opt %s -p batch-rows,stack-rows --split-input-file | FileCheck %s

// The loop gains a batch of products, which an If renews. The index stays, so that it still fails out of range.
// CHECK-LABEL: (%batched:
// CHECK:      pir.index %batched, %i
// CHECK:      [[BATCH:%[0-9]+]] = pir.if
// CHECK:        pir.slice %batched
// CHECK:        pir.matmul {{.*}}, %w : tensor<?x1x128xf32>
// CHECK:      %y = pir.index [[BATCH]]
pir.program version 1 (%batched: tensor<?x1x128xf32>, %w: tensor<128x128xf32>, %h: tensor<1x128xf32>, %c: tensor<i1>) {
  %n, %r = pir.while %c (%i = 0, %a = %h) {
    %row = pir.index %batched, %i
    %y = pir.matmul %row, %w
    %j = pir.add %i, 1
    pir.yield %c, %j, %y
  }
  pir.return %r
}

// -----

// A position that does not count up by one says nothing of the next trip's row.
// CHECK-LABEL: (%skipping:
// CHECK: %y = pir.matmul %row, %w
pir.program version 1 (%skipping: tensor<?x1x128xf32>, %w: tensor<128x128xf32>, %h: tensor<1x128xf32>, %c: tensor<i1>) {
  %n, %r = pir.while %c (%i = 0, %a = %h) {
    %row = pir.index %skipping, %i
    %y = pir.matmul %row, %w
    %j = pir.add %i, 2
    pir.yield %c, %j, %y
  }
  pir.return %r
}

// -----

// Small elements go into one tensor. Large ones stay in their array, which never copies them.
// CHECK-LABEL: (%small:
// CHECK:      %more = pir.concat %a, {{.*}} : tensor<?x4xf32>
// CHECK-NEXT: %others = pir.array_append %b, %large
// CHECK:      %second = pir.array_stack %s
// CHECK-NEXT: pir.return %r, %second
pir.program version 1 (%small: tensor<4xf32>, %large: tensor<4000xf32>, %c: tensor<i1>) {
  %none = pir.array_create : array<tensor<4xf32>>
  %nothing = pir.array_create : array<tensor<4000xf32>>
  %r, %s = pir.while %c (%a = %none, %b = %nothing) {
    %more = pir.array_append %a, %small
    %others = pir.array_append %b, %large
    pir.yield %c, %more, %others
  }
  %first = pir.array_stack %r
  %second = pir.array_stack %s
  pir.return %first, %second
}
