; The part of a crew that runs without the GIL. See crew.py, which has the same two structures.

%Board = type {i64, i64, ptr}                    ; number, inside, job
%Job = type {ptr, ptr, i64, ptr, i64, i64, i64}  ; and then its counters

declare i32 @sched_yield()

define void @post(ptr %board, i64 %number, ptr %job) {
  %job.at = getelementptr %Board, ptr %board, i64 0, i32 2
  store ptr %job, ptr %job.at
  store atomic i64 %number, ptr %board seq_cst, align 8
  ret void
}

define i64 @lead(ptr %board, i64 %patience, ptr %job) {
  call i1 @work(ptr %job, i64 0)
  %inside = call i64 @close(ptr %board, i64 %patience)
  ret i64 %inside
}

; Lets no more helpers in, and waits a little. Returns how many are still inside.
define i64 @close(ptr %board, i64 %patience) {
start:
  %inside.at = getelementptr %Board, ptr %board, i64 0, i32 1
  store atomic i64 0, ptr %board seq_cst, align 8
  br label %look
look:
  %looks = phi i64 [0, %start], [%more, %wait]
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %is.empty = icmp eq i64 %inside, 0
  br i1 %is.empty, label %end, label %wait
wait:
  call i32 @sched_yield()
  %more = add i64 %looks, 1
  %is.early = icmp ult i64 %looks, %patience
  br i1 %is.early, label %look, label %end
end:
  ret i64 %inside
}

; Joins each job after the one of this number, until there is a lull. Returns the last number.
define i64 @serve(ptr %board, i64 %patience, i64 %seat, i64 %seen) {
start:
  %inside.at = getelementptr %Board, ptr %board, i64 0, i32 1
  %job.at = getelementptr %Board, ptr %board, i64 0, i32 2
  br label %look
look:
  %last = phi i64 [%seen, %start], [%last, %wait], [%number, %leave]
  %looks = phi i64 [0, %start], [%more, %wait], [%kept, %leave]
  %number = load atomic i64, ptr %board seq_cst, align 8
  %is.new = icmp ugt i64 %number, %last
  br i1 %is.new, label %enter, label %wait
wait:
  call i32 @sched_yield()
  %more = add i64 %looks, 1
  %is.early = icmp ult i64 %looks, %patience
  br i1 %is.early, label %look, label %end
enter:  ; It counts itself in and looks again, so either it sees the close or the leader sees it.
  atomicrmw add ptr %inside.at, i64 1 seq_cst
  %again = load atomic i64, ptr %board seq_cst, align 8
  %is.open = icmp eq i64 %again, %number
  br i1 %is.open, label %join, label %leave
join:
  %job = load ptr, ptr %job.at
  %was.wanted = call i1 @work(ptr %job, i64 %seat)
  %afresh = select i1 %was.wanted, i64 0, i64 %looks
  br label %leave
leave:
  %kept = phi i64 [%looks, %enter], [%afresh, %join]
  atomicrmw sub ptr %inside.at, i64 1 seq_cst
  br label %look
end:
  ret i64 %last
}

; Calls the kernel with a seat's own arguments and workspace, if the job has that seat.
define i1 @work(ptr %address, i64 %seat) {
start:
  %job = load %Job, ptr %address
  %seats = extractvalue %Job %job, 6
  %is.wanted = icmp ult i64 %seat, %seats
  br i1 %is.wanted, label %run, label %end
run:
  %joined.at = getelementptr %Job, ptr %address, i64 1
  atomicrmw add ptr %joined.at, i64 1 monotonic
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %arguments.size = extractvalue %Job %job, 2
  %workspaces = extractvalue %Job %job, 3
  %workspace.size = extractvalue %Job %job, 4
  %share = extractvalue %Job %job, 5
  %arguments.offset = mul i64 %seat, %arguments.size
  %workspace.offset = mul i64 %seat, %workspace.size
  %own = getelementptr i8, ptr %arguments, i64 %arguments.offset
  %workspace = getelementptr i8, ptr %workspaces, i64 %workspace.offset
  %taken = getelementptr i8, ptr %address, i64 64
  call void %kernel(ptr %own, ptr %workspace, ptr %taken, i64 %share, i64 %seat, i64 %seats)
  br label %end
end:
  ret i1 %is.wanted
}
