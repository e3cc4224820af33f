// RUN: pir-opt %s -p cse,dce --split-input-file | FileCheck %s

// CHECK-LABEL: (%twice:
// CHECK:      %a = pir.mul %twice,
// CHECK-NEXT: %rows = pir.reduce_sum %a {axes = [0]}
// CHECK-NEXT: %columns = pir.reduce_sum %a {axes = [1]}
// CHECK-NEXT: pir.return %a, %a, %rows, %columns
pir.program version 1 (%twice: tensor<4x4xf32>) {
  %a = pir.mul %twice, 2.0
  %b = pir.mul %twice, 2.0
  %rows = pir.reduce_sum %a {axes = [0]}
  %columns = pir.reduce_sum %b {axes = [1]}
  pir.return %a, %b, %rows, %columns
}

// -----

// CHECK-LABEL: (%zeros:
// CHECK: pir.return %a, %b
pir.program version 1 (%zeros: tensor<4xf32>) {
  %a = pir.mul %zeros, 0.0
  %b = pir.mul %zeros, -0.0
  pir.return %a, %b
}

// -----

// A region sees what stands before it, but not what its sibling computes, and nothing after it sees inside.
// CHECK-LABEL: (%scopes:
// CHECK:      %first = pir.neg %outer
// CHECK:      } else {
// CHECK-NEXT: %second = pir.neg %outer
// CHECK:      %third = pir.neg %outer
pir.program version 1 (%scopes: tensor<4xf32>, %c: tensor<i1>) {
  %outer = pir.exp %scopes
  %r = pir.if %c {
    %inner = pir.exp %scopes
    %first = pir.neg %inner
    pir.yield %first
  } else {
    %second = pir.neg %outer
    pir.yield %second
  }
  %third = pir.neg %outer
  pir.return %r, %third
}

// -----

// A large, cheap value is computed again, sooner than held across another. What is small behind it is still merged.
// CHECK-LABEL: (%large:
// CHECK:      %again = pir.exp %large
// CHECK-NEXT: %most = pir.reduce_max %again
// CHECK-NEXT: pir.return %sum, %least, %most, %sum
pir.program version 1 (%large: tensor<100000xf32>) {
  %first = pir.exp %large
  %sum = pir.reduce_sum %first {axes = [0]}
  %between = pir.sin %large
  %least = pir.reduce_min %between {axes = [0]}
  %again = pir.exp %large
  %most = pir.reduce_max %again {axes = [0]}
  %same_sum = pir.reduce_sum %again {axes = [0]}
  pir.return %sum, %least, %most, %same_sum
}

// -----

// A large value is merged where it is alive anyway, and where it is costly.
// CHECK-LABEL: (%alive:
// CHECK: %both = pir.add %product, %between
// CHECK: pir.return %first, %first, %sum, %most
pir.program version 1 (%alive: tensor<100x100xf32>) {
  %first = pir.exp %alive
  %product = pir.matmul %alive, %alive
  %sum = pir.reduce_sum %product {axes = [0, 1]}
  %between = pir.sin %alive
  %again = pir.exp %alive
  %product_again = pir.matmul %alive, %alive
  %both = pir.add %product_again, %between
  %most = pir.reduce_max %both {axes = [0, 1]}
  pir.return %first, %again, %sum, %most
}

// -----

// A few bytes for each row are kept beside rows of 4 KiB. With a size of their own, they could be the larger.
// CHECK-LABEL: (%dwarfed:
// CHECK:      %rows = pir.iota %n
// CHECK:      %others = pir.iota %m
// CHECK:      %wide = pir.matmul
// CHECK-NEXT: %more_others = pir.iota %m
// CHECK-NEXT: %c = pir.gather %wide, %rows
pir.program version 1 (%dwarfed: tensor<?x1024xf32>, %w: tensor<1024x1024xf32>, %m: tensor<i64>) {
  %n = pir.dim %dwarfed {axis = 0}
  %rows = pir.iota %n
  %a = pir.gather %dwarfed, %rows {axis = 0}
  %others = pir.iota %m
  %b = pir.reduce_sum %others {axes = [0]}
  %wide = pir.matmul %a, %w
  %more_rows = pir.iota %n
  %more_others = pir.iota %m
  %c = pir.gather %wide, %more_rows {axis = 0}
  %d = pir.reduce_max %more_others {axes = [0]}
  pir.return %b, %c, %d
}
