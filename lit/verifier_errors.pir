// RUN: not pir-opt %s --split-input-file 2>&1 | FileCheck %s

// Each program breaks one rule, and the error names the line.

pir.program version 1 (%x: tensor<4xf32>) {
  %y = pir.exp %x
// CHECK: verifier_errors.pir:[[# @LINE + 1]]:1: this region of a pir.program must end in pir.return
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    %y = pir.exp %x
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: this region of a pir.if must end in pir.yield
  } else {
    pir.yield %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.yield must be the last op of its region
    pir.yield %x
    %y = pir.exp %x
  } else {
    pir.yield %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.yield cannot stand in a pir.program, which ends in pir.return
  pir.yield %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.return cannot stand in a pir.if, which ends in pir.yield
    pir.return %x
  } else {
    pir.yield %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    pir.yield %x
  } else {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.if: the regions yield 1 and 2 values
    pir.yield %x, %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    pir.yield %x
  } else {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.if: result 0 is tensor<4xf32> in one region but tensor<i1> in the other
    pir.yield %c
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.if: the condition must be one bool
  %r = pir.if %x {
    pir.yield %x
  } else {
    pir.yield %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %x) {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.while: the body yields 1 values, but must yield a condition and 1 loop values
    pir.yield %x
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %x) {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.while: the condition must be one bool
    pir.yield %a, %a
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %x) {
    %b = pir.concat %a, %a
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.while: loop value 0 is tensor<4xf32> but is yielded as tensor<8xf32>; declare it as tensor<?xf32>
    pir.yield %c, %b
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.while: loop value 0 is tensor<4xf64> but starts as tensor<4xf32>; cast it
  %r = pir.while %c (%a = %x : tensor<4xf64>) {
    pir.yield %c, %a
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: %z is used before its definition
  %y = pir.exp %z
  %z = pir.exp %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    %y = pir.exp %x
    pir.yield %x
  } else {
    pir.yield %x
  }
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: %y is used outside the region that defines it
  pir.return %y
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.if %c {
    %y = pir.exp %x
    pir.yield %x
  } else {
    // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: %y is used outside the region that defines it
    pir.yield %y
  }
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %input: tensor<f32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: %inpt is not defined; did you mean '%input'?
  %y = pir.exp %inpt
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: %x is already defined
  %x = pir.exp %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp has 1 results, but 2 are named
  %y, %z = pir.exp %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp gives tensor<4xf32>, not tensor<5xf32>
  %y = pir.exp %x : tensor<5xf32>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp has 1 results, but 2 types are given
  %y = pir.exp %x : tensor<4xf32>, tensor<4xf32>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.add: has 1 operands, but takes 2
  %y = pir.add %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: tensor<4xf64>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.add: operands have dtypes float32 and float64
  %y = pir.add %x, %w
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: tensor<3xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.add: shapes [4] and [3] do not broadcast
  %y = pir.add %x, %w
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp: needs floating-point operands, found bool
  %y = pir.exp %c
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: tensor<*xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp: the rank of a tensor<*xf32> is unknown
  %y = pir.exp %w
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: array<tensor<4xf32>>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.exp: expected a tensor, found array<tensor<4xf32>>
  %y = pir.exp %w
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.array_length: expected a tensor array
  %y = pir.array_length %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: array<tensor<4xi64>>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.array_append: a tensor<4xf32> cannot go into an array<tensor<4xi64>>
  %y = pir.array_append %w, %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %w: tensor<2x3xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.matmul: cannot multiply shapes [2, 3] and [2, 3]
  %y = pir.matmul %w, %w
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reshape: cannot reshape [4] to [3]
  %y = pir.reshape %x, 3
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reshape: a size or position must be a tensor<i64>
  %y = pir.reshape %x, %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.index: index 4 is out of range for an axis of size 4
  %y = pir.index %x, 4
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reduce_sum: axis 1 is out of range for rank 1
  %y = pir.reduce_sum %x {axes = [1]}
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reduce_sum: attribute 'axes' is missing
  %y = pir.reduce_sum %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reduce_sum: there is no attribute 'axis'; did you mean 'axes'?
  %y = pir.reduce_sum %x {axis = [0]}
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.reduce_sum: attribute 'axes' must be a list of integers
  %y = pir.reduce_sum %x {axes = 0}
  pir.return %x
}

// -----

// CHECK: verifier_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.program: two inputs are named 'x'
pir.program version 1 (%x: tensor<f32>, %y: tensor<f32> as "x") {
  pir.return %x
}
