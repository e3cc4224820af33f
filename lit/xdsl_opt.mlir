// RUN: xdsl-opt %s -p cse,dce --split-input-file | FileCheck %s --check-prefixes CHECK,CSE
// RUN: xdsl-opt %s -p canonicalize --split-input-file | FileCheck %s --check-prefixes CHECK,CANON
// RUN: xdsl-opt %s -p 'pir-canonicalize{fold=true},pir-dce' --split-input-file -t pir | FileCheck %s --check-prefix OURS

// xDSL's own CSE merges twins and drops what is unused, but does not merge barriers.
// CHECK-LABEL: "pir.program"
// CSE:         %a = "pir.exp"(%x)
// CSE-NEXT:    %sum = "pir.add"(%a, %a)
// CSE-NEXT:    %p = "pir.barrier"(%x)
// CSE-NEXT:    %q = "pir.barrier"(%x)
// CSE-NEXT:    "pir.return"(%sum, %p, %q)
"pir.program"() <{names = ["x", "c"], dims = [[], []]}> ({
^bb0(%x: tensor<4xf32>, %c: tensor<i1>):
  %a = "pir.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %b = "pir.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %sum = "pir.add"(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %p = "pir.barrier"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %q = "pir.barrier"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %unused = "pir.if"(%c) ({
    %r = "pir.barrier"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.yield"(%r) : (tensor<4xf32>) -> ()
  }, {
    "pir.yield"(%x) : (tensor<4xf32>) -> ()
  }) : (tensor<i1>) -> tensor<4xf32>
  "pir.return"(%sum, %p, %q) <{names = ["sum", "p", "q"]}> : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> ()
}) : () -> ()

// -----

// xDSL's own canonicalize folds, and applies each op's `simplify`. Adding 0.0 stays, since it changes -0.0.
// CHECK-LABEL: "pir.program"
// CANON-NEXT:  ^bb0
// CANON-NEXT:  %[[ZERO:.*]] = "pir.constant"() <{value = dense<0.000000e+00> : tensor<f32>}>
// CANON-NEXT:  %kept = "pir.add"(%x, %[[ZERO]])
// CANON-NEXT:  "pir.return"(%kept)
"pir.program"() <{names = ["x"], dims = [[]]}> ({
^bb0(%x: tensor<4xf32>):
  %one = "pir.constant"() <{value = dense<1.0> : tensor<f32>}> : () -> tensor<f32>
  %zero = "pir.sub"(%one, %one) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %same = "pir.mul"(%x, %one) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %kept = "pir.add"(%same, %zero) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  "pir.return"(%kept) <{names = ["y"]}> : (tensor<4xf32>) -> ()
}) : () -> ()

// -----

// A position that would be out of range is not folded: that is an error only in a run that gets there.
// CHECK-LABEL: "pir.program"
// CANON:       %six = "pir.add"(%three, %three)
"pir.program"() <{names = ["x"], dims = [[]]}> ({
^bb0(%x: tensor<4xf32>):
  %three = "pir.constant"() <{value = dense<3> : tensor<i64>}> : () -> tensor<i64>
  %six = "pir.add"(%three, %three) : (tensor<i64>, tensor<i64>) -> tensor<i64>
  %y = "pir.index"(%x, %six) : (tensor<4xf32>, tensor<i64>) -> tensor<f32>
  "pir.return"(%y) <{names = ["y"]}> : (tensor<f32>) -> ()
}) : () -> ()

// -----

// pir's passes fold a weight whose elements are in the IR, and leave one whose elements are in a file.
// CHECK-LABEL: "pir.program"
// OURS:        pir.constant [-1.0, -2.0] : tensor<2xf32>
// OURS-NEXT:   %far = pir.weight {key = "far"} : tensor<100xf32>
// OURS-NEXT:   %b = pir.neg %far
"pir.program"() <{names = [], dims = []}> ({
  %near = "pir.weight"() <{key = "near", value = dense<[1.0, 2.0]> : tensor<2xf32>}> : () -> tensor<2xf32>
  %far = "pir.weight"() <{key = "far"}> : () -> tensor<100xf32>
  %a = "pir.neg"(%near) : (tensor<2xf32>) -> tensor<2xf32>
  %b = "pir.neg"(%far) : (tensor<100xf32>) -> tensor<100xf32>
  "pir.return"(%a, %b) <{names = ["a", "b"]}> : (tensor<2xf32>, tensor<100xf32>) -> ()
}) : () -> ()
