// RUN: pir-opt %s -p join-scatters,dce --split-input-file | FileCheck %s

// Each trip writes three elements, and no row.
// CHECK-LABEL: (%looped:
// CHECK: pir.while
// CHECK-NOT: pir.set_slice
// CHECK: pir.scatter %a, %v, %{{.*}}, %{{.*}} : tensor<50x100xf32>
// CHECK-NOT: pir.set_slice
// CHECK: pir.return
pir.program version 1 (%looped: tensor<50x100xf32>, %v: tensor<3xf32>, %js: tensor<3xi64>, %n: tensor<i64>) {
  %zero = pir.constant 0 : tensor<i64>
  %one = pir.constant 1 : tensor<i64>
  %any = pir.lt %zero, %n
  %count, %done = pir.while %any (%i = %zero : tensor<i64>, %a = %looped : tensor<50x100xf32>) {
    %row = pir.index %a, %i
    %new = pir.scatter %row, %v, %js
    %b = pir.set_slice %a, %new, %i {axes = [0], indexed = [0]}
    %next = pir.add %i, %one
    %more = pir.lt %next, %n
    pir.yield %more, %next, %b
  } : tensor<i64>, tensor<50x100xf32>
  pir.return %done
}

// -----

// The row goes to another place than it came from, so all of it is written.
// CHECK-LABEL: (%moved:
// CHECK: %new = pir.scatter %row, %v, %js
// CHECK-NEXT: %b = pir.set_slice %a, %new, %zero
pir.program version 1 (%moved: tensor<50x100xf32>, %v: tensor<3xf32>, %js: tensor<3xi64>, %n: tensor<i64>) {
  %zero = pir.constant 0 : tensor<i64>
  %one = pir.constant 1 : tensor<i64>
  %any = pir.lt %zero, %n
  %count, %done = pir.while %any (%i = %zero : tensor<i64>, %a = %moved : tensor<50x100xf32>) {
    %row = pir.index %a, %i
    %new = pir.scatter %row, %v, %js
    %b = pir.set_slice %a, %new, %zero {axes = [0], indexed = [0]}
    %next = pir.add %i, %one
    %more = pir.lt %next, %n
    pir.yield %more, %next, %b
  } : tensor<i64>, tensor<50x100xf32>
  pir.return %done
}
