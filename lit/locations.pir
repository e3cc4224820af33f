// RUN: pir-opt %s -p expand,canonicalize,fold,licm,cse,sink,dce,fuse,schedule,unpin --locations | FileCheck %s

// An op keeps its place when it is hoisted, inlined, expanded or fused.
// CHECK:      %fixed = pir.exp %w {{.*}} loc("model.onnx" node "hoisted")
// CHECK-NEXT: pir.while
// CHECK:        pir.add {{.*}} loc("locations.pir":15:14)
// CHECK:        pir.reduce_max {{.*}} loc("locations.pir":20:10)
// CHECK:        pir.exp {{.*}} loc("locations.pir":20:10)
// CHECK:      } : tensor<4xf32> loc("locations.pir":12:8)

pir.program version 1 (%x: tensor<4xf32>, %w: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%a = %x) {
    %fixed = pir.exp %w loc("model.onnx" node "hoisted")
    %s = pir.if true {
      %sum = pir.add %a, %fixed
      pir.yield %sum
    } else {
      pir.yield %a
    }
    %y = pir.softmax %s {axes = [0]}
    pir.yield %c, %y
  }
  pir.return %r
}
